// Walks down K through a few neighbouring channels of a quantized matrix.
#pragma once

#include "cpu/convert.h"
#include "cpu/decode.h"
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

// A format, and whether the weights have zeros: what the inner loops are compiled for.
template <class CodeFormat, bool kHasZeros>
struct Encoding {
  using Format = CodeFormat;
  static constexpr bool kZeros = kHasZeros;
};

// Inputs [begin, end) of a matrix's channels from first_channel on.
struct Region {
  const Weights& weights;
  int64_t matrix;
  int first_channel;
  int begin, end;  // `begin` is at the edge of a tile.
};

// kVectors vectors of channels, and one span of their inputs at a time. A span is the inputs that
// share a tile and a group. The last one may reach past K, into the tile's padding.
template <class Encoding, int kVectors>
class Strip {
 public:
  using Format = typename Encoding::Format;
  using Codes = TileCodes<Format>;
  static constexpr int kChannels = kVectors * kLanes;
  static_assert(kChannels % kTileN == 0, "a strip is made of whole tiles");
  static_assert(kChannelStep % kChannels == 0, "a block is made of whole strips");

  JAXQ_INLINE explicit Strip(const Region& region) : region_(region) {
    const Weights& w = region.weights;
    span_k_ = int(min<int64_t>(int64_t{1} << w.group_shift, Format::kTileK));
    // Past N the last tile stands in. Its results are never stored.
    for (int i = 0; i < 2 * kTiles; ++i) {
      rows_[i] = min(region.first_channel / kTileN + i, w.n_tiles - 1);
    }
  }

  // Calls body(first input of the tile, first run, end run) for each span, in order.
  template <class Body>
  JAXQ_INLINE void for_each_span(Body&& body) {
    for (int k = region_.begin; k < region_.end; k += span_k_) {
      const int in_tile = unsigned(k) % Format::kTileK;
      if (in_tile == 0) read_tiles(k);
      read_group(k);
      body(k - in_tile, in_tile / Codes::kRunK, (in_tile + span_k_) / Codes::kRunK);
    }
  }

  // code - zero. Taking zero * sum(x) off afterwards would be cheaper, but cancels badly.
  JAXQ_INLINE Floats unscaled(int vector, int run, int i) const {
    const Floats code = codes_[vector].code(run, i);
    return Encoding::kZeros ? code - zeros_[vector] : code;
  }

  JAXQ_INLINE Floats scale(int vector) const { return scales_[vector]; }

 private:
  static constexpr int kTiles = kChannels / kTileN;
  static constexpr int kPrefetchK = kPanelDepth;

  JAXQ_INLINE const uint32_t* tile_at(int row, int k) const {
    // Tiles are stored [K tile][N tile]: neighbouring channels are adjacent, and K is strided.
    const Weights& w = region_.weights;
    const int64_t k_tile = region_.matrix * w.k_tiles + unsigned(k) / Format::kTileK;
    return w.codes + (k_tile * w.n_tiles + rows_[row]) * Format::kTileWords;
  }

  JAXQ_INLINE int64_t group_at(int row, int k) const {
    const Weights& w = region_.weights;
    return ((region_.matrix * w.groups + (k >> w.group_shift)) * w.n_tiles + rows_[row]) * kTileN;
  }

  JAXQ_INLINE void read_tiles(int k) {
    prefetch(k + kPrefetchK);
    JAXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes_[v].read(tile_at(v * kLanes / kTileN, k), v * kLanes % kTileN);
    }
  }

  JAXQ_INLINE void read_group(int k) {
    const Weights& w = region_.weights;
    JAXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = group_at(v * kLanes / kTileN, k) + v * kLanes % kTileN;
      scales_[v] = w.group_scales ? from_f16(load<Shorts>(w.group_scales + at)) : broadcast(1);
      if constexpr (Encoding::kZeros) zeros_[v] = from_f16(load<Shorts>(w.zeros + at));
    }
  }

  // The region's end is followed by the next strip's beginning, which hardware cannot foresee.
  JAXQ_INLINE void prefetch(int k) const {
    const Weights& w = region_.weights;
    const bool next_strip = k >= region_.end;
    if (next_strip) k = min(k - region_.end + region_.begin, region_.end - 1);
    JAXQ_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const int row = next_strip ? kTiles + i : i;
      JAXQ_UNROLL
      for (int word = 0; word < Format::kTileWords; word += 16) {
        __builtin_prefetch(tile_at(row, k) + word);
      }
      if (w.group_scales) __builtin_prefetch(w.group_scales + group_at(row, k));
      if constexpr (Encoding::kZeros) __builtin_prefetch(w.zeros + group_at(row, k));
    }
  }

  const Region region_;
  int span_k_;
  int64_t rows_[2 * kTiles];  // Tiles along N: this strip's, then the next one's.
  Codes codes_[kVectors];
  Floats scales_[kVectors], zeros_[kVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
