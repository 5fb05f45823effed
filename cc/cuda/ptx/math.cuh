// Arithmetic that CUDA's own functions wrap in more instructions.
#pragma once

#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::ptx {

// Subnormal results become 0.
__device__ __forceinline__ float exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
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
