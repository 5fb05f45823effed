// An RMS norm before a matmul. Only the gain is applied to x. The division by the root comes after
// the product, as the token's scale, so the product need not wait for the sum of the squares.
#pragma once

#include "cuda/numeric.cuh"
#include "fusion.h"

namespace jaxq::cuda {

// As Inputs, for x times the gain.
class NormedInputs {
 public:
  struct Raw {
    EightFloats x, gain;
  };

  __device__ explicit NormedInputs(const FusedMatmul& fused)
      : norm_(fused.norm), x_(fused.parts[0].x), k_(fused.parts[0].weights.k) {}

  __device__ Raw fetch(int row, int k) const {
    if (k >= k_) return {};
    return {{x_, DType::kBF16, int64_t{row} * k_ + k}, {norm_.gain, gain_dtype(), k}};
  }

  __device__ void unpack(float (&values)[8], const Raw& raw) const {
    float gains[8];
    raw.x.unpack(values, DType::kBF16), raw.gain.unpack(gains, gain_dtype());
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= gains[i] + norm_.gain_offset;
  }

  // For a whole warp, with kAtOnce loads in flight.
  template <int kAtOnce>
  __device__ float token_scale(int row) const {
    float sum = 0;
#pragma unroll 1
    for (int first = threadIdx.x % 32 * 8; first < k_; first += 256 * kAtOnce) {
      EightFloats runs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int k = first + 256 * i;
        if (k < k_) runs[i] = {x_, DType::kBF16, int64_t{row} * k_ + k};
      }
#pragma unroll
      for (const EightFloats& run : runs) {
        float values[8], squares = 0;
        run.unpack(values, DType::kBF16);
#pragma unroll
        for (float value : values) squares = fmaf(value, value, squares);
        sum += squares;
      }
    }
    __syncwarp();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return rsqrtf(__fadd_rn(__fdividef(sum, k_), norm_.epsilon));
  }

 private:
  // Says to the compiler that float16 needs no code.
  __device__ DType gain_dtype() const {
    return norm_.gain_dtype == DType::kF32 ? DType::kF32 : DType::kBF16;
  }

  const Norm& norm_;
  const void* x_;
  int k_;
};

}  // namespace jaxq::cuda
