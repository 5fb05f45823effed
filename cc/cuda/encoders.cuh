// How activations are encoded for the multipliers. Kernels are templates over these types.
//
// A token is kPlanes rows of kBits an element. `store` writes eight consecutive inputs, from input
// `k` of a row on. A whole warp calls it, and neighbouring lanes hold neighbouring inputs.
#pragma once

#include <cuda_fp8.h>

#include "cuda/encoding.h"
#include "cuda/numeric.cuh"

namespace jaxq::cuda {

template <class ElementType, class SumType, int kElementBits, Activations kType>
struct EncoderBase {
  using Element = ElementType;
  using Sum = SumType;
  static constexpr int kBits = kElementBits, kPlanes = 1;
  static constexpr int kMmaK = 256 / kBits;
  static constexpr Activations kActivations = kType;
  static constexpr bool kQuantized = kType != Activations::kFloat;
  static constexpr bool kScaled = kQuantized;

  JAXQ_INLINE static constexpr int bytes(int inputs) { return inputs * kBits / 8; }

  __device__ static ActivationScale scale(Activations type, float peak) { return {type, peak}; }
};

// Where a lane's eight inputs go. Nothing is written unless `active`.
struct Target {
  char* row;
  int k;
  int64_t plane_bytes;
  bool active;

  template <class Bits>
  __device__ void write(int plane, int offset, Bits bits) const {
    if (active) *reinterpret_cast<Bits*>(row + plane * plane_bytes + offset) = bits;
  }

  template <class T>
  __device__ void write_rounded(int plane, const float (&values)[8]) const {
    T rounded[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rounded[i] = T(values[i]);
    write(plane, 2 * k, bit_cast<uint4>(rounded));
  }
};

// The weights' bytes for 16 inputs alternate between the first eight and the last eight. Two lanes
// trade halves to put their activations in that order.
__device__ __forceinline__ uint2 interleave(uint2 bytes) {
  const bool odd = threadIdx.x % 2;
  const uint32_t traded = __shfl_xor_sync(~0u, odd ? bytes.x : bytes.y, 1);
  const uint32_t first = odd ? traded : bytes.x, second = odd ? bytes.y : traded;
  return {permute(first, second, 0x5140), permute(first, second, 0x7362)};
}

// Byte `index` of each of eight rounded values.
__device__ __forceinline__ uint2 integer_bytes(const float (&values)[8], int index = 0) {
  auto quad = [&](int first) {
    auto pair = [&](int i) {
      return permute(__float2int_rn(values[i]), __float2int_rn(values[i + 1]), 0x40 + 0x11 * index);
    };
    return permute(pair(first), pair(first + 2), 0x5410);
  };
  return {quad(0), quad(4)};
}

__device__ __forceinline__ __nv_fp8x2_storage_t e4m3_pair(const float (&values)[8], int first) {
  return __nv_cvt_float2_to_fp8x2({values[first], values[first + 1]}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint2 e4m3_bytes(const float (&values)[8]) {
  const __nv_fp8x2_storage_t pairs[] = {e4m3_pair(values, 0), e4m3_pair(values, 2),
                                        e4m3_pair(values, 4), e4m3_pair(values, 6)};
  return bit_cast<uint2>(pairs);
}

template <Encoding kEncoding>
struct Encoder;

template <class T>
struct NativeEncoder : EncoderBase<T, float, 16, Activations::kFloat> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    target.write_rounded<T>(0, values);
  }
};

template <>
struct Encoder<Encoding::kBF16> : NativeEncoder<bf16> {};

template <>
struct Encoder<Encoding::kF16> : NativeEncoder<half> {};

template <>
struct Encoder<Encoding::kSplitFloat> : EncoderBase<bf16, float, 16, Activations::kFloat> {
  static constexpr int kPlanes = 2;

  __device__ static void store(const Target& target, const float (&values)[8]) {
    float high[8], low[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Truncated, since rounding could carry a finite value up to infinity.
      high[i] = __uint_as_float(__float_as_uint(values[i]) & 0xffff0000);
      low[i] = values[i] - high[i];
    }
    target.write_rounded<bf16>(0, high);
    target.write_rounded<bf16>(1, low);
  }
};

// As many significant bits as TF32, at twice its speed.
template <>
struct Encoder<Encoding::kScaledF16> : NativeEncoder<half> {
  static constexpr bool kScaled = true;

  struct PowerOfTwo {
    float multiplier, scale;
  };

  // Brings the peak to [2^14, 2^15).
  __device__ static PowerOfTwo scale(Activations, float peak) {
    const int exponent = max(int(__float_as_uint(peak) >> 23) - 14, 1);
    return {__int_as_float((254 - exponent) << 23), __int_as_float(exponent << 23)};
  }
};

template <>
struct Encoder<Encoding::kInt8> : EncoderBase<int8_t, int, 8, Activations::kInt8> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    target.write(0, target.k, interleave(integer_bytes(values)));
  }
};

template <>
struct Encoder<Encoding::kInt16> : EncoderBase<int8_t, int, 8, Activations::kInt16> {
  static constexpr int kPlanes = 2;

  __device__ static void store(const Target& target, const float (&values)[8]) {
    target.write(0, target.k, interleave(integer_bytes(values, 1)));
    target.write(1, target.k, interleave(integer_bytes(values, 0)));
  }
};

// In the order of interleave.
template <>
struct Encoder<Encoding::kWholeInt16> : EncoderBase<int16_t, int, 16, Activations::kInt16> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    const uint2 low = interleave(integer_bytes(values, 0)),
                high = interleave(integer_bytes(values, 1));
    target.write(0, 2 * target.k,
                 uint4{permute(low.x, high.x, 0x5140), permute(low.x, high.x, 0x7362),
                       permute(low.y, high.y, 0x5140), permute(low.y, high.y, 0x7362)});
  }
};

// As in the weights, a word's low nibbles are from the first 16 of 32 inputs.
template <>
struct Encoder<Encoding::kInt4> : EncoderBase<s4, int, 4, Activations::kInt4> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    const uint2 bytes = interleave(integer_bytes(values));
    const bool late = threadIdx.x & 2;
    const uint32_t traded = __shfl_xor_sync(~0u, late ? bytes.x : bytes.y, 2);
    const uint32_t low = late ? traded : bytes.x, high = late ? bytes.y : traded;
    const int word = target.k / 32 * 4 + threadIdx.x % 2 * 2 + late;
    target.write(0, 4 * word, (low & 0x0f0f0f0f) | (high << 4 & 0xf0f0f0f0));
  }
};

template <>
struct Encoder<Encoding::kE4m3> : EncoderBase<e4m3, float, 8, Activations::kFp8> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    target.write(0, target.k, interleave(e4m3_bytes(values)));
  }
};

// Either type holds every e4m3.
using WidenedE4m3 = std::conditional_t<(kArchitecture >= 80), bf16, half>;

template <>
struct Encoder<Encoding::kE4m3InBF16> : EncoderBase<WidenedE4m3, float, 16, Activations::kFp8> {
  __device__ static void store(const Target& target, const float (&values)[8]) {
    float rounded[8];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const half2 pair = __nv_cvt_fp8x2_to_halfraw2(e4m3_pair(values, i), __NV_E4M3);
      rounded[i] = __low2float(pair), rounded[i + 1] = __high2float(pair);
    }
    target.write_rounded<WidenedE4m3>(0, rounded);
  }
};

// Returns visitor(Tag<Encoder<encoding>>{}) if the encoding is one of those listed, or else {}.
template <Encoding kFirst, Encoding... kRest, class Visitor>
auto visit_encoding(Encoding encoding, Visitor&& visitor)
    -> decltype(visitor(Tag<Encoder<kFirst>>{})) {
  if (encoding == kFirst) return visitor(Tag<Encoder<kFirst>>{});
  if constexpr (sizeof...(kRest) > 0) return visit_encoding<kRest...>(encoding, visitor);
  return {};
}

}  // namespace jaxq::cuda
