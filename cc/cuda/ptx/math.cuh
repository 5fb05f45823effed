// Arithmetic that CUDA's own functions wrap in more instructions.
#pragma once

namespace jaxq::cuda::ptx {

// Subnormal results become 0.
__device__ __forceinline__ float exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

}  // namespace jaxq::cuda::ptx
