// The operand descriptor: where one batch of tokens, and the matrix that it meets, lie in memory.
//
// Kernels find every array through this, so it alone knows that the weights are indexed by the
// batch's matrix, and x, its scales and the result by the batch's x_matrix.
#pragma once

#include "cuda/batch.cuh"

namespace jaxq::cuda {

// `row` counts tiles of channels, `k` inputs, and `token` from the batch's first.
struct Operands {
  const Matmul& matmul;
  const Staged& staged;
  const Weights& weights;
  Batch batch;

  __device__ Operands(const Matmul& its_matmul, const Staged& its_staged, const Batch& its_batch)
      : matmul(its_matmul), staged(its_staged), weights(matmul.weights), batch(its_batch) {}

  __device__ Operands(const Problem& problem, const Batch& its_batch)
      : Operands(problem.matmul, problem.staged, its_batch) {}

  // Fewer than n_tiles if the matrix is a range of another's channels.
  __device__ int rows() const { return ceil_div(unsigned(weights.n), kTileN); }

  template <class Decoder>
  __device__ const uint32_t* codes(int k_tile, int row) const {
    return weights.codes + weights.tile_index(batch.matrix, k_tile, row) * Decoder::kTileWords;
  }

  // In the group scales and the zeros, of the row's first channel.
  __device__ int64_t group_index(int k, int row) const {
    return weights.group_index(batch.matrix, weights.group_of(k), row);
  }

  template <class Decoder>
  __device__ const char* group_scales(int k, int row) const {
    return static_cast<const char*>(weights.group_scales) +
           group_index(k, row) * Decoder::kScaleBytes;
  }

  __device__ const char* zeros(int k, int row) const {
    return reinterpret_cast<const char*>(weights.zeros + group_index(k, row));
  }

  // Bytes from one group's scales or zeros to the next one's.
  template <class Decoder>
  __device__ uint32_t group_pitch() const {
    return weights.n_tiles * uint32_t{kTileN * Decoder::kScaleBytes};
  }

  __device__ const float* levels() const { return weights.levels_of(batch.matrix); }

  // In the channel scales and the bias.
  __device__ int64_t channel_index(int channel) const {
    return int64_t{batch.matrix} * weights.n + channel;
  }

  // In x and in the result.
  __device__ int64_t token_row(int token = 0) const {
    return batch.x_matrix * int(matmul.m) + batch.first_token + token;
  }

  __device__ int64_t out_index(int token, int channel) const {
    return token_row(token) * weights.n + channel;
  }

  __device__ const char* staged_x(int token = 0) const {
    return staged.x + token_row(token) * staged.pitch;
  }

  // These two have a scale for each token of the batch.
  __device__ const float* token_scales() const {
    return staged.token_scales_of(batch.x_matrix) + batch.first_token;
  }

  __device__ const float* x_scales(int k) const {
    return staged.group_scales_of(batch.x_matrix, weights.group_of(k)) + batch.first_token;
  }
};

}  // namespace jaxq::cuda
