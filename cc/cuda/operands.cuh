// The forms in which activations meet the tensor cores. Kernels are templates over these.
//
// A token is stored as kPlanes rows of kBytes an element, and its product is the sum of theirs.
#pragma once

#include "cuda/numeric.cuh"

namespace jaxq::cuda {

template <class T>
__device__ __forceinline__ void store_rounded(char* target, const float (&values)[8]) {
  alignas(16) T rounded[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rounded[i] = T(values[i]);
  *reinterpret_cast<uint4*>(target) = bit_cast<uint4>(rounded);
}

// bfloat16 or float16, as they come.
template <class T>
struct Native {
  using Element = T;
  static constexpr int kPlanes = 1, kBytes = 2;
  static constexpr bool kVerbatim = true;

  __device__ static void store(char* target, int, const float (&values)[8]) {
    store_rounded<T>(target, values);
  }
};

// float32, as the sum of two bfloat16 terms: 16 significant bits.
struct SplitFloat {
  using Element = bf16;
  static constexpr int kPlanes = 2, kBytes = 2;
  static constexpr bool kVerbatim = false;

  __device__ static void store(char* target, int plane_bytes, const float (&values)[8]) {
    float high[8], low[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Truncated, since rounding could carry a finite value up to infinity.
      high[i] = __uint_as_float(__float_as_uint(values[i]) & 0xffff0000);
      low[i] = values[i] - high[i];
    }
    store_rounded<bf16>(target, high);
    store_rounded<bf16>(target + plane_bytes, low);
  }
};

}  // namespace jaxq::cuda
