// The operand descriptor: where one block's weights lie in memory.
//
// Kernels find every array through this, so it alone knows how stacks are indexed. It describes one
// matrix. A call with several makes one for each.
#pragma once

#include <cstdint>

#include "problem.h"

namespace jaxq::cpu {

// Some channels of one matrix of the stack, over all of K.
struct Block {
  int64_t matrix;
  int32_t first_channel;  // A multiple of kChannelStep.
  int32_t channels;
};

// `channel` counts from the block's first.
struct Operands {
  const Weights& weights;
  Block block;

  // The tile that holds a channel. Past N the last one stands in, and its sums are never stored.
  JAXQ_INLINE int n_tile(int channel) const {
    const int in_matrix = block.first_channel + channel;
    return int(unsigned(in_matrix < weights.n ? in_matrix : weights.n - 1) / kTileN);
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

}  // namespace jaxq::cpu
