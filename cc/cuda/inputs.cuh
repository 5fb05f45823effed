// Reads activations of any type and alignment, eight at a time, and scales them for an encoder.
#pragma once

#include "cuda/encoders.cuh"

namespace jaxq::cuda {

// Rows of `k` elements. Reads past a row's end give zeros, so one token cannot spoil another.
class Inputs {
 public:
  // Eight elements in flight.
  struct Raw {
    alignas(16) uint32_t words[8];
  };

  JAXQ_INLINE static bool is_aligned(const Matmul& matmul) {
    return matmul.weights.k % 8 == 0 && reinterpret_cast<uintptr_t>(matmul.x) % 16 == 0;
  }

  // `aligned_bf16` may be a constant, which makes for much shorter code.
  __device__ explicit Inputs(const Matmul& matmul, bool aligned_bf16 = false)
      : x_(static_cast<const char*>(matmul.x)),
        dtype_(aligned_bf16 ? DType::kBF16 : matmul.x_dtype),
        k_(matmul.weights.k),
        aligned_(aligned_bf16 || is_aligned(matmul)) {}

  // `k` is a multiple of 8.
  __device__ Raw fetch(int64_t row, int k) const {
    Raw raw{};
    const char* first = x_ + (row * k_ + k) * size_of(dtype_);
    auto* vectors = reinterpret_cast<uint4*>(raw.words);
    if (!aligned_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (k + i >= k_) break;
        raw.words[i] = dtype_ == DType::kS8 ? int8_t(first[i]) : load_bits(first, dtype_, i);
      }
    } else if (k < k_ && dtype_ == DType::kS8) {
      *reinterpret_cast<uint2*>(raw.words) = *reinterpret_cast<const uint2*>(first);
    } else if (k < k_) {
      vectors[0] = *reinterpret_cast<const uint4*>(first);
      if (dtype_ == DType::kF32) vectors[1] = *reinterpret_cast<const uint4*>(first + 16);
    }
    return raw;
  }

  __device__ void unpack(float (&values)[8], const Raw& raw) const {
    auto each = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = convert(i);
    };
    auto halves = [&](int i) { return raw.words[i / 2] >> 16 * (i % 2); };
    if (!aligned_) {
      each([&](int i) {
        return is_integer(dtype_) ? int16_t(raw.words[i]) : to_float(raw.words[i], dtype_);
      });
    } else if (dtype_ == DType::kBF16) {
      each([&](int i) { return to_float(halves(i), DType::kBF16); });
    } else if (dtype_ == DType::kF16) {
      each([&](int i) { return to_float(halves(i), DType::kF16); });
    } else if (dtype_ == DType::kF32) {
      each([&](int i) { return __uint_as_float(raw.words[i]); });
    } else if (dtype_ == DType::kS16) {
      each([&](int i) { return int16_t(halves(i)); });
    } else {
      each([&](int i) { return int8_t(raw.words[i / 4] >> 8 * (i % 4)); });
    }
  }

  // The largest magnitude among inputs first, first + stride, ... of a row, by runs of eight.
  __device__ uint32_t peak_bits(int64_t row, int first, int stride) const {
    uint32_t peak = 0;
#pragma unroll 1
    for (int k = first; k < k_; k += 2 * stride) {
      const Raw raw[] = {fetch(row, k), fetch(row, k + stride)};
      peak = max(peak, max(peak_bits(raw[0]), peak_bits(raw[1])));
    }
    return peak;
  }

  __device__ uint32_t peak_bits(const Raw& raw) const {
    float values[8];
    unpack(values, raw);
    return peak_bits(values);
  }

  // Magnitudes are compared as integers, so that NaN wins.
  __device__ static uint32_t peak_bits(const float (&values)[8]) {
    uint32_t peak = 0;
#pragma unroll
    for (float value : values) peak = max(peak, __float_as_uint(value) & 0x7fffffff);
    return peak;
  }

 private:
  const char* x_;
  DType dtype_;
  int k_;
  bool aligned_;
};

// The maximum over each `lanes` neighbouring lanes of a warp, a power of two.
__device__ __forceinline__ uint32_t max_over_lanes(uint32_t value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Which scales a call's activations get.
template <class Encoder>
struct Scaling {
  const Matmul& matmul;

  __device__ bool is_dynamic() const { return Encoder::kScaled && !is_integer(matmul.x_dtype); }
  __device__ bool per_group() const { return Encoder::kQuantized && matmul.weights.group_scales; }
  __device__ bool needs_token_peak() const { return is_dynamic() && !per_group(); }

  // What a token's whole result is multiplied by.
  __device__ float token_scale(int64_t row, uint32_t token_peak) const {
    if (needs_token_peak()) return scale_of(token_peak).scale;
    return matmul.x_scale ? matmul.x_scale[matmul.one_x_scale ? 0 : row] : 1;
  }

  // Scales a lane's inputs to the encoding's range, for a whole warp. Returns their group's scale.
  __device__ float apply(float (&values)[8], uint32_t token_peak) const {
    if (!is_dynamic()) return 1;
    const int lanes = 1 << (matmul.weights.group_shift - 3);
    const auto scale =
        scale_of(per_group() ? max_over_lanes(Inputs::peak_bits(values), lanes) : token_peak);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, scale.multiplier);
    return scale.scale;
  }

 private:
  __device__ auto scale_of(uint32_t peak) const {
    return Encoder::scale(matmul.activations, __uint_as_float(peak));
  }
};

}  // namespace jaxq::cuda
