// The operand descriptor: where one block's tokens, weights and results lie in memory.
//
// Kernels find every array through this, so it alone knows how stacks and ragged calls are indexed.
// It describes one matrix. A call with several would make one for each.
#pragma once

#include <cstdint>

#include "problem.h"

namespace jaxq::cpu {

// One task: some tokens and channels of one matrix of the stack, over all of K.
struct Block {
  int64_t matrix, first_token;
  int32_t first_channel;  // A multiple of kChannelStep.
  int32_t tokens, channels;
};

// The weights' side, which is all that dequantize has. `channel` counts from the block's first.
struct WeightOperands {
  const Weights& weights;
  Block block;

  // The tile that holds a channel. Past N the last one stands in, and its sums are never stored.
  JAXQ_INLINE int n_tile(int channel) const {
    const int tile = int(unsigned(block.first_channel + channel) / kTileN);
    return tile < weights.n_tiles ? tile : weights.n_tiles - 1;
  }

  template <class Decoder>
  JAXQ_INLINE const uint32_t* codes(int k, int channel) const {
    const int k_tile = int(unsigned(k) / Decoder::kTileK);
    return weights.codes +
           weights.tile_index(block.matrix, k_tile, n_tile(channel)) * Decoder::kTileWords;
  }

  // In the group scales and the zeros, of the first channel in the same tile.
  JAXQ_INLINE int64_t group_index(int k, int channel) const {
    return weights.group_index(block.matrix, weights.group_of(k), n_tile(channel));
  }

  JAXQ_INLINE const float* levels() const { return weights.levels_of(block.matrix); }

  JAXQ_INLINE sub1::Streams::Range stream(int channel) const {
    return weights.streams.channel(block.matrix, weights.n, block.first_channel + channel);
  }

  // In the channel scales and the bias, and among the rows of dequantize's result.
  JAXQ_INLINE int64_t channel_index(int channel) const {
    return block.matrix * weights.n + block.first_channel + channel;
  }
};

// `token` counts from the block's first.
struct Operands : WeightOperands {
  const Matmul& matmul;

  JAXQ_INLINE Operands(const Matmul& its_matmul, const Block& its_block)
      : WeightOperands{its_matmul.weights, its_block}, matmul(its_matmul) {}

  // In x, its scales and the result. A ragged call has one matrix of each.
  JAXQ_INLINE int64_t token_row(int token) const {
    return (matmul.group_sizes ? 0 : block.matrix * matmul.m) + block.first_token + token;
  }

  JAXQ_INLINE int64_t x_index(int token, int k) const { return token_row(token) * weights.k + k; }

  JAXQ_INLINE int64_t out_index(int token, int channel) const {
    return token_row(token) * weights.n + block.first_channel + channel;
  }
};

}  // namespace jaxq::cpu
