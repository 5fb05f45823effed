// Scales a GEMM's sums, adds the bias and writes the result.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/numeric.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda::gemm {

// One lane's view: channels `channel` and `channel + 1`, and tokens from `first_token` on. Made
// before the main loop, so that its loads are long done when they are needed.
template <int kTokens>
class Output {
 public:
  // `factor` is a power of two that the sums still lack.
  __device__ Output(const Problem& problem, int64_t matrix, int64_t first_token, int channel,
                    float factor)
      : problem_(problem),
        index_((matrix * problem.matmul.m + first_token) * problem.matmul.weights.n + channel),
        tokens_(min(problem.matmul.m - first_token, int64_t{kTokens})),
        channels_(problem.matmul.weights.n - channel),
        factor_(factor) {
    const auto& [matmul, staged] = problem;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t at = matrix * matmul.weights.n + channel + r;
      scales_[r] = r < channels_ ? matmul.weights.channel_scales[at] : 0;
      bias_bits_[r] = r < channels_ && matmul.bias ? load_bits(matmul.bias, matmul.bias_dtype, at) : 0;
    }
    if (staged.token_scales) {
      token_scales_ = staged.token_scales + matrix * staged.scale_pitch + first_token;
      if (8 * threadIdx.x % 256 < tokens_) ptx::prefetch_to_l1(token_scales_ + 8 * threadIdx.x % 256);
    }
  }

  // Writes kTiles tiles of 8 tokens: the first, and every stride-th after it. sum(j, i) is element
  // i of the j-th of them, as mma lays it out.
  template <int kTiles, class Sum>
  __device__ void write(Sum sum, int first_tile = 0, int stride = 1) const {
    const Matmul& matmul = problem_.matmul;
    const int n = matmul.weights.n;
    if (channels_ <= 0) return;
    if (size_of(matmul.out_dtype) == 2 && n % 2 == 0 && uintptr_t(matmul.out) % 4 == 0) {
      each_pair<kTiles>(sum, first_tile, stride, [&](int64_t index, float2 y) {
        static_cast<uint32_t*>(matmul.out)[index >> 1] =
            matmul.out_dtype == DType::kF16 ? bit_cast<uint32_t>(__float22half2_rn(y))
                                            : bit_cast<uint32_t>(__float22bfloat162_rn(y));
      });
    } else {
      each_pair<kTiles>(sum, first_tile, stride, [&](int64_t index, float2 y) {
        store_float(matmul.out, matmul.out_dtype, index, y.x);
        if (channels_ > 1) store_float(matmul.out, matmul.out_dtype, index + 1, y.y);
      });
    }
  }

 private:
  template <int kTiles, class Sum, class Store>
  __device__ void each_pair(Sum sum, int first_tile, int stride, Store store) const {
    const Matmul& matmul = problem_.matmul;
    const float scales[] = {scales_[0] * factor_, scales_[1] * factor_};
    const float bias[] = {to_float(bias_bits_[0], matmul.bias_dtype),
                          to_float(bias_bits_[1], matmul.bias_dtype)};
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const int token = 8 * (first_tile + j * stride) + threadIdx.x % 4 * 2;
      float2 token_scales{1, 1};
      if (token_scales_ && token < tokens_) {
        token_scales = __ldg(reinterpret_cast<const float2*>(token_scales_ + token));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto result = [&](int r) {
          return scale_and_bias(sum(j, 2 * r + i), scales[r], i ? token_scales.y : token_scales.x,
                                bias[r]);
        };
        const int64_t index = index_ + int64_t{token + i} * matmul.weights.n;
        if (token + i < tokens_) store(index, float2{result(0), result(1)});
      }
    }
  }

  const Problem& problem_;
  const int64_t index_;
  const int tokens_, channels_;  // That exist, from this lane's first on.
  const float factor_;
  float scales_[2];
  uint32_t bias_bits_[2];
  const float* token_scales_ = nullptr;
};

}  // namespace jaxq::cuda::gemm
