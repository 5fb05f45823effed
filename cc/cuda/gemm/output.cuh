// Scales a GEMM's sums, adds the bias and writes the result.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda::gemm {

// One lane's view: channels `channel` and `channel + 1`, and a batch of tokens. Made
// before the main loop, so that its loads are long done when they are needed.
class Output {
 public:
  // `factor` is a power of two that the sums still lack.
  __device__ Output(const Problem& problem, const Batch& batch, int channel, float factor)
      : problem_(problem),
        index_(batch.row(problem.matmul) * problem.matmul.weights.n + channel),
        tokens_(batch.tokens),
        channels_(problem.matmul.weights.n - channel),
        factor_(factor) {
    const auto& [matmul, staged] = problem;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t at = int64_t{batch.matrix} * matmul.weights.n + channel + r;
      scales_[r] = r < channels_ ? matmul.weights.channel_scales[at] : 0;
      bias_bits_[r] =
          r < channels_ && matmul.bias ? load_bits(matmul.bias, matmul.bias_dtype, at) : 0;
    }
    if (staged.token_scales) {
      token_scales_ = staged.token_scales + batch.x_matrix * staged.scale_pitch + batch.first_token;
      if (8 * threadIdx.x % 256 < tokens_)
        ptx::prefetch_to_l1(token_scales_ + 8 * threadIdx.x % 256);
    }
  }

  // Writes kTiles tiles of 8 tokens: the first, and every stride-th after it. sum(j, i) is element
  // i of the j-th of them, as mma lays it out.
  template <int kTiles, class Sum>
  __device__ void write(Sum sum, int first_tile = 0, int stride = 1) const {
    const Matmul& matmul = problem_.matmul;
    const DType dtype = matmul.out_dtype;
    // Stores are predicated: the tensor cores idle meanwhile, and branches would double the time.
    if (dtype != DType::kF32 && matmul.weights.n % 2 == 0 && uintptr_t(matmul.out) % 4 == 0) {
      each_pair<kTiles>(sum, first_tile, stride, [&](char* out, float2 y, bool inside) {
        ptx::store_if(inside, out, narrow_pair(y, dtype));
      });
    } else {
      each_pair<kTiles>(sum, first_tile, stride, [&](char* out, float2 y, bool inside) {
        const bool wide = dtype == DType::kF32, both = inside && channels_ > 1;
        ptx::store_if(inside && wide, out, __float_as_uint(y.x));
        ptx::store_if(both && wide, out + 4, __float_as_uint(y.y));
        ptx::store_if(inside && !wide, out, uint16_t(narrow_pair(y, dtype)));
        ptx::store_if(both && !wide, out + 2, uint16_t(narrow_pair(y, dtype) >> 16));
      });
    }
  }

 private:
  template <int kTiles, class Sum, class Store>
  __device__ void each_pair(Sum sum, int first_tile, int stride, Store store) const {
    const Matmul& matmul = problem_.matmul;
    const int lane = threadIdx.x % 32, in_tile = lane % 4 * 2;
    const float scales[] = {scales_[0] * factor_, scales_[1] * factor_};
    const float bias[] = {to_float(bias_bits_[0], matmul.bias_dtype),
                          to_float(bias_bits_[1], matmul.bias_dtype)};

    // The warp's lanes hold the scales of four tiles between them.
    float token_scales[ceil_div(kTiles, 4)];
#pragma unroll
    for (int i = 0; i < ceil_div(kTiles, 4); ++i) {
      const int token = 8 * (first_tile + (4 * i + lane / 8) * stride) + lane % 8;
      token_scales[i] = token_scales_ ? token_scales_[min(token, tokens_ - 1)] : 1;
    }

    const int size = size_of(matmul.out_dtype), first_token = 8 * first_tile + in_tile;
    const int64_t pitch = int64_t{matmul.weights.n} * size;
    char* out = static_cast<char*>(matmul.out) + index_ * size + first_token * pitch;
    const int tokens = channels_ > 0 ? tokens_ - first_token : 0;
#pragma unroll
    for (int j = 0; j < kTiles; ++j, out += 8 * stride * pitch) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float token_scale = __shfl_sync(~0u, token_scales[j / 4], j % 4 * 8 + in_tile + i);
        const float2 y{scale_and_bias(sum(j, i), scales[0], token_scale, bias[0]),
                       scale_and_bias(sum(j, 2 + i), scales[1], token_scale, bias[1])};
        store(out + i * pitch, y, 8 * j * stride + i < tokens);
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
