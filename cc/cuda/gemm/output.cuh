// Takes a GEMM's sums through the epilogue, and stores them two channels at a time.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/gemm/geometry.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda::gemm {

constexpr int kChunkTiles = kChunkTokens / 8;

// One lane's view of a row and a batch. Sums are laid out as mma's: of a tile of 8 tokens, element
// i is for channel 2g + i / 2 and token 2t + i % 2.
class Output {
 public:
  // `factor` is a power of two that the sums still lack.
  __device__ Output(const Operands& operands, int row, float factor)
      : dtype_(operands.matmul.out_dtype),
        channels_(operands.weights.n - channel(row)),
        tokens_(operands.batch.tokens),
        own_tokens_(channels_ > 0 ? tokens_ - first_token() : 0),
        pitch_(uint64_t(operands.weights.n) * size_of(dtype_)),
        out_(static_cast<char*>(operands.matmul.out) +
             operands.out_index(first_token(), channel(row)) * size_of(dtype_)),
        packs_(dtype_ != DType::kF32 && (pitch_ | uintptr_t(operands.matmul.out)) % 4 == 0),
        token_scales_(operands.staged.token_scales ? operands.token_scales() : nullptr),
        epilogues_{Epilogue(operands, channel(row)).ready(operands.matmul, factor),
                   Epilogue(operands, channel(row) + 1).ready(operands.matmul, factor)} {}

  // Fetches what the constructor will read, with no registers to hold it meanwhile.
  __device__ static void prefetch(const Operands& operands, int row) {
    const Matmul& matmul = operands.matmul;
    const int64_t at = operands.channel_index(min(channel(row), operands.weights.n - 1));
    ptx::prefetch_to_l1(operands.weights.channel_scales + at);
    if (matmul.bias) {
      ptx::prefetch_to_l1(static_cast<const char*>(matmul.bias) + at * size_of(matmul.bias_dtype));
    }
    if (const int token = threadIdx.x % 32 * 8;
        operands.staged.token_scales && token < operands.batch.tokens) {
      ptx::prefetch_to_l1(operands.token_scales() + token);
    }
  }

  // Writes the batch, of at most kTiles tiles. sum(j, i) is element i of tile j.
  template <int kTiles, class Sum>
  __device__ void write(Sum sum) const {
    if (!packs_) return write_singly<kTiles>(sum);
    constexpr int kChunks = kTiles / kChunkTiles;
    float token_scales[kChunks];  // Each lane loads one of a chunk's.
#pragma unroll
    for (int c = 0; c < kChunks; ++c) token_scales[c] = token_scale(32 * c + threadIdx.x % 32);

#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c > 0 && c * kChunkTokens >= tokens_) break;
      float2 y[2 * kChunkTiles];
#pragma unroll
      for (int i = 0; i < 2 * kChunkTiles; ++i) {
        const int j = c * kChunkTiles + i / 2;
        const float scale = __shfl_sync(~0u, token_scales[c], i / 2 * 8 + first_token() + i % 2);
        y[i] = {epilogues_[0](sum(j, i % 2), scale), epilogues_[1](sum(j, 2 + i % 2), scale)};
      }
      // Stores are predicated, since branches would double the time.
#pragma unroll
      for (int i = 0; i < 2 * kChunkTiles; ++i) {
        const int token = c * kChunkTokens + i / 2 * 8 + i % 2;
        ptx::store_if(token < own_tokens_, out_ + token * pitch_, narrow_pair(y[i], dtype_));
      }
    }
  }

  // For any type and alignment of the result.
  __device__ void write_tile(int tile, float4 sums) const {
    const int token = 8 * tile;
    const float scales[] = {token_scale(token + first_token()),
                            token_scale(token + first_token() + 1)};
    const float2 y[] = {{epilogues_[0](sums.x, scales[0]), epilogues_[1](sums.z, scales[0])},
                        {epilogues_[0](sums.y, scales[1]), epilogues_[1](sums.w, scales[1])}};
    char* out = out_ + token * pitch_;
#pragma unroll
    for (int i = 0; i < 2; ++i, out += pitch_) {
      const bool first = token + i < own_tokens_, second = first && channels_ > 1;
      const uint32_t word = narrow_pair(y[i], dtype_);
      if (packs_) {
        ptx::store_if(first, out, word);
      } else if (dtype_ == DType::kF32) {
        ptx::store_if(first, out, __float_as_uint(y[i].x));
        ptx::store_if(second, out + 4, __float_as_uint(y[i].y));
      } else {
        ptx::store_if(first, out, uint16_t(word));
        ptx::store_if(second, out + 2, uint16_t(word >> 16));
      }
    }
  }

 private:
  __device__ static int channel(int row) { return row * kTileN + threadIdx.x % 32 / 4 * 2; }
  __device__ static int first_token() { return threadIdx.x % 4 * 2; }

  __device__ float token_scale(int token) const {
    return token_scales_ && token < tokens_ ? token_scales_[token] : 1;
  }

  // Unrolled, this would be most of a kernel's code. Registers have no index, so the loop moves the
  // sums down instead.
  template <int kTiles, class Sum>
  __device__ void write_singly(Sum sum) const {
    float4 sums[kTiles];
#pragma unroll
    for (int j = 0; j < kTiles; ++j) sums[j] = {sum(j, 0), sum(j, 1), sum(j, 2), sum(j, 3)};
#pragma unroll 1
    for (int done = 0; 8 * done < tokens_; done += kChunkTiles) {
#pragma unroll
      for (int j = 0; j < kChunkTiles; ++j) write_tile(done + j, sums[j]);
#pragma unroll
      for (int j = kChunkTiles; j < kTiles; ++j) sums[j - kChunkTiles] = sums[j];
    }
  }

  const DType dtype_;
  const int channels_;  // That exist, from this lane's first on.
  const int tokens_;
  const int own_tokens_;  // Likewise.
  const uint64_t pitch_;
  char* const out_;
  const bool packs_;  // Whether a lane's two channels make an aligned word.
  const float* const token_scales_;
  const Epilogue::Ready epilogues_[2];
};

}  // namespace jaxq::cuda::gemm
