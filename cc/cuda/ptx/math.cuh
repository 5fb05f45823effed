// Arithmetic that CUDA's own functions wrap in more instructions.
#pragma once

#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::ptx {

// Subnormal results become 0.
__device__ __forceinline__ float exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// sm_89: the two e4m3 values in one half of a word, as float16.
__device__ __forceinline__ uint32_t widen_e4m3(uint32_t word, bool high) {
#define JAXQ_WIDEN(half) \
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; cvt.rn.f16x2.e4m3x2 %0, " half ";}" : "+r"(word))
  if (high) JAXQ_WIDEN("h");
  if (!high) JAXQ_WIDEN("l");
#undef JAXQ_WIDEN
  return word;
}

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  if constexpr (kArchitecture < 80) return a > b || a != a ? a : b;
  if constexpr (kArchitecture >= 80) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// sm_80: to [-limit, limit]. It keeps a NaN.
__device__ __forceinline__ float clamp_magnitude(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(limit), "f"(-limit));
  return value;
}

}  // namespace jaxq::cuda::ptx
