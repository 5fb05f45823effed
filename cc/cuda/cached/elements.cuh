// The types that a cache stores, and how they become the operands of the tensor cores.
//
// Of each chunk of 16 dims, lane 4g + t of an mma holds two pairs. With 16-bit elements pair r is
// dims 8r + 2t + {0, 1}. Bytes are left where ldmatrix puts them, which makes it dims
// 4t + r + {0, 2}, and the queries and the results follow that order.
#pragma once

#include "cuda/cached/problem.h"
#include "cuda/codes.cuh"

namespace jaxq::cuda::cached {

template <class Float>
struct FloatElement {
  using T = Float;
  static constexpr int kBytes = 2;
  static constexpr bool kScaled = false;
  // Keeps small probabilities out of float16's subnormals.
  static constexpr float kProbabilityScale = std::is_same_v<T, half> ? 0x1p14f : 1;

  // `words` are an ldmatrix of [two runs of 8 keys][two runs of 16 bytes].
  __device__ static uint32_t pair(const uint32_t (&words)[4], int keys, int, int r) {
    return words[2 * keys + r];
  }

  // Stores eight dims, from `dim` on.
  __device__ static void store_query(char* row, int dim, const float (&values)[8]) {
    Target{row, dim, 0, true}.write_rounded<T>(0, values);
  }

  // Likewise, given the head's largest magnitude. Returns its scale.
  __device__ static float store(const Target& target, const float (&values)[8], float) {
    target.write_rounded<T>(0, values);
    return 1;
  }
};

template <class Decoder, Activations kType>
struct ByteElement {
  using T = bf16;
  static constexpr int kBytes = 1;
  static constexpr bool kScaled = true;
  static constexpr float kProbabilityScale = 1;

  __device__ static uint32_t pair(const uint32_t (&words)[4], int keys, int chunk, int r) {
    return decode_pair<Decoder, T>(words[2 * keys + chunk], r);
  }

  __device__ static void store_query(char* row, int dim, const float (&values)[8]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Pair<T> pairs[] = {narrow<T>({values[r], values[r + 2]}),
                               narrow<T>({values[r + 4], values[r + 6]})};
      *reinterpret_cast<uint2*>(row + dim / 16 * 32 + 16 * r + dim % 16) = bit_cast<uint2>(pairs);
    }
  }

  __device__ static float store(const Target& target, const float (&values)[8], float peak) {
    const ActivationScale scale(kType, peak);
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = __fmul_rn(values[i], scale.multiplier);
    target.write(0, target.k,
                 kType == Activations::kFp8 ? e4m3_bytes(scaled) : integer_bytes(scaled));
    return scale.scale;
  }
};

template <class Visitor>
auto visit_element(CacheFormat format, Visitor visitor) {
  switch (format) {
    case CacheFormat::kBF16:
      return visitor(FloatElement<bf16>{});
    case CacheFormat::kF16:
      return visitor(FloatElement<half>{});
    case CacheFormat::kInt8:
      return visitor(ByteElement<Int8, Activations::kInt8>{});
    default:
      return visitor(ByteElement<Fp8, Activations::kFp8>{});
  }
}

}  // namespace jaxq::cuda::cached
