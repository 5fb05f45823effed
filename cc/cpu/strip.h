// Walks down K through a few neighbouring channels of a quantized matrix.
#pragma once

#include "cpu/convert.h"
#include "cpu/decode.h"
#include "cpu/kernels.h"
#include "cpu/ternary.h"

namespace jaxq::cpu::JAXQ_ISA {

// A format, and whether the weights have zeros: what the inner loops are compiled for.
template <class CodeFormat, bool kHasZeros>
struct Encoding {
  using Decoder = CodeFormat;
  static constexpr bool kZeros = kHasZeros;
};

// Where a region starts. `k` is a multiple of kDepth.
struct Corner {
  int channel, k;
};

// A strip of one matrix's channels, by kDepth inputs or what is left of K.
struct Region {
  const Weights& weights;
  int64_t matrix;
  Corner corner;
  Corner next;  // Of the region to prefetch.

  JAXQ_INLINE int depth() const { return min(kDepth, weights.k - corner.k); }
};

// A block's regions are taken in the order of memory: across its channels, then down K.
JAXQ_INLINE Region region_at(const Weights& w, const Block& block, Corner corner, int channels) {
  Corner next{corner.channel + channels, corner.k};
  if (next.channel >= block.first_channel + block.channels) {
    next = {block.first_channel, corner.k + kDepth};
  }
  return {w, block.matrix, corner, next};
}

constexpr int kMaxSpanK = 64;  // Decoded ahead, a longer span would crowd the L1 cache.

// Inputs that share a tile and a group. The last span may reach past K, into the padding.
struct Span {
  int tile_offset;  // The tile's first input, counted from the region's.
  int first_run, end_run;
};

// A region that is kVectors vectors wide, one span at a time.
template <class Encoding, int kVectors, template <class> class Decoder = TileCodes>
class Strip {
 public:
  using Decoder = typename Encoding::Decoder;
  using Codes = Decoder<Decoder>;
  static constexpr int kChannels = kVectors * kLanes;
  static_assert(kChannels % kTileN == 0, "a strip is made of whole tiles");
  static_assert(kChannelStep % kChannels == 0, "a block is made of whole strips");
  static_assert(Decoder::kTileK % kMaxSpanK == 0, "a tile is made of whole spans");
  static_assert(kDepth % Decoder::kTileK == 0, "a region is made of whole tiles");

  JAXQ_INLINE explicit Strip(const Region& region) : w_(region.weights), region_(region) {}

  // Calls body(span) for each span, in order.
  template <class Body>
  JAXQ_INLINE void for_each_span(Body&& body) {
    const int span_k = int(min<int64_t>(int64_t{1} << w_.group_shift, kMaxSpanK));
    for (int offset = 0, depth = region_.depth(); offset < depth; offset += span_k) {
      const int in_tile = unsigned(offset) % Decoder::kTileK;
      if (in_tile == 0) read_tiles(region_.corner.k + offset);
      read_group(region_.corner.k + offset);
      look_ahead(min(region_.next.k + offset, w_.k - 1));
      body(Span{offset - in_tile, in_tile / Codes::kRunK, (in_tile + span_k) / Codes::kRunK});
    }
  }

  // code - zero. Taking zero * sum(x) off afterwards would be cheaper, but cancels badly.
  JAXQ_INLINE Floats unscaled(int vector, int run, int i) const {
    const Floats code = codes_[vector].code(run, i);
    return Encoding::kZeros ? code - zeros_[vector] : code;
  }

  JAXQ_INLINE const Codes& codes(int vector) const { return codes_[vector]; }
  JAXQ_INLINE Floats scale(int vector) const { return scales_[vector]; }
  JAXQ_INLINE Floats zero(int vector) const { return Encoding::kZeros ? zeros_[vector] : Floats{}; }

  // Fetches a run's share of the next region. Whole tiles at once would stall on the memory queue.
  template <int kCount = kVectors>
  JAXQ_INLINE void prefetch(int run, int first_vector = 0) const {
    constexpr int kRunWords = Decoder::kTileWords * Codes::kRunK / Decoder::kTileK;
    JAXQ_UNROLL
    for (int channel = 0; channel < kCount * kLanes; channel += kTileN) {
      __builtin_prefetch(upcoming_[(first_vector * kLanes + channel) / kTileN] + run * kRunWords);
    }
  }

 private:
  static constexpr int kTiles = kChannels / kTileN;

  // The i-th tile across from a corner. Past N the last one stands in; its sums are never stored.
  JAXQ_INLINE int n_tile(Corner corner, int i) const {
    return min(int(unsigned(corner.channel) / kTileN) + i, w_.n_tiles - 1);
  }

  JAXQ_INLINE const uint32_t* tile_at(int n_tile, int k) const {
    const int64_t k_tile = region_.matrix * w_.k_tiles + unsigned(k) / Decoder::kTileK;
    return w_.codes + (k_tile * w_.n_tiles + n_tile) * Decoder::kTileWords;
  }

  JAXQ_INLINE int64_t group_at(int n_tile, int k) const {
    return ((region_.matrix * w_.groups + (k >> w_.group_shift)) * w_.n_tiles + n_tile) * kTileN;
  }

  JAXQ_INLINE void read_tiles(int k) {
    JAXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes_[v].read(tile_at(n_tile(region_.corner, v * kLanes / kTileN), k), v * kLanes % kTileN);
    }
  }

  JAXQ_INLINE void read_group(int k) {
    JAXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at =
          group_at(n_tile(region_.corner, v * kLanes / kTileN), k) + v * kLanes % kTileN;
      scales_[v] = w_.group_scales ? from_f16(load<Shorts>(w_.group_scales + at)) : broadcast(1);
      if constexpr (Encoding::kZeros) zeros_[v] = from_f16(load<Shorts>(w_.zeros + at));
    }
  }

  // Finds the next region's tiles at input k, and prefetches their scales.
  JAXQ_INLINE void look_ahead(int k) {
    JAXQ_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const int tile = n_tile(region_.next, i);
      upcoming_[i] = tile_at(tile, k);
      if (w_.group_scales) __builtin_prefetch(w_.group_scales + group_at(tile, k));
      if constexpr (Encoding::kZeros) __builtin_prefetch(w_.zeros + group_at(tile, k));
    }
  }

  const Weights w_;
  const Region region_;
  const uint32_t* upcoming_[kTiles];
  Codes codes_[kVectors];
  Floats scales_[kVectors], zeros_[kVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
