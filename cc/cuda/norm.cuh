// An RMS norm before a matmul. Only the gain is applied to x. The division by the root comes after
// the product, as the token's scale, so the product need not wait for the sum of the squares.
#pragma once

#include "cuda/numeric.cuh"
#include "fusion.h"

namespace jaxq::cuda {

// As Inputs, for x times the gain.
class NormedInputs {
 public:
  static constexpr int kShares = 4;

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

  // One of the kShares terms of a token's sum of squares. For a whole warp.
  __device__ float squares(int row, int share) const {
    constexpr int kAtOnce = 4, kStride = 32 * kShares;
    const int count = k_ / 8;
    const uint4* vectors = static_cast<const uint4*>(x_) + int64_t{row} * count;
    float sum = 0;
#pragma unroll 1
    for (int first = 32 * share + threadIdx.x % 32; first < count; first += kStride * kAtOnce) {
      // Without a branch, which would keep the loads from overlapping.
      uint4 runs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) runs[i] = vectors[min(first + kStride * i, count - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float of_run = 0;
#pragma unroll
        for (uint32_t word : {runs[i].x, runs[i].y, runs[i].z, runs[i].w}) {
          const float low = __uint_as_float(word << 16), high = __uint_as_float(word & 0xffff0000);
          of_run = fmaf(high, high, fmaf(low, low, of_run));
        }
        sum += first + kStride * i < count ? of_run : 0;
      }
    }
    __syncwarp();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
  }

  __device__ float token_scale(const float* shares) const {
    const float sum = (shares[0] + shares[1]) + (shares[2] + shares[3]);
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
