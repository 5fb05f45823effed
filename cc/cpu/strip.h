// Walks down a region's tiles, unpacking them and prefetching those of the next region.
#pragma once

#include "cpu/region.h"
#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kSlabRuns = kSlabK / kRunK;

// A region that is kVectors vectors wide, one slab at a time.
template <class Unpacker, int kVectors>
class Strip {
  using Tile = typename Unpacker::Tile;
  static constexpr int kTiles = Groups<kVectors>::kTiles;

 public:
  // kRunK inputs of the current slab.
  struct Run {
    // level - zero. Taking zero * sum(x) off afterwards would be cheaper, but cancels badly.
    JAXQ_INLINE Floats unscaled(int vector, int t, int i) const {
      const Floats level = codes.level(strip.tiles_[vector], t, i);
      return Unpacker::kZeros ? level - zeros[vector] : level;
    }

    JAXQ_INLINE ShortPairs pair(int vector, int t, int pair) const {
      return codes.pair(strip.tiles_[vector], t, pair);
    }

    // Fetches a quad's share of the next region. Whole tiles at once would stall on memory.
    template <int kCount = kVectors>
    JAXQ_INLINE void prefetch(int t, int first_vector = 0) const {
      JAXQ_UNROLL
      for (int channel = 0; channel < kCount * kLanes; channel += kTileN) {
        const char* tile = strip.upcoming_[(first_vector * kLanes + channel) / kTileN];
        __builtin_prefetch(tile + (index * kQuads + t) * strip.quad_bytes_);
      }
    }

    const Strip& strip;
    const typename Unpacker::Run codes;
    const Floats* zeros;
    int index;  // In its tile.
  };

  JAXQ_INLINE Strip(const Unpacker& unpacker, const Region& region, const Groups<kVectors>& groups)
      : unpacker_(unpacker),
        region_(region),
        groups_(groups),
        tile_shift_(__builtin_ctz(unpacker.tile_k)),
        quad_bytes_(4 * unpacker.tile_words * (kRunK / kQuads) >> tile_shift_) {}

  // Calls body(first input) for each slab, in order. The last may reach past K, into the padding.
  template <class Body>
  JAXQ_INLINE void for_each_slab(Body body) {
    for (int first = 0, depth = region_.depth(); first < depth; first += kSlabK) {
      if ((first & (unpacker_.tile_k - 1)) == 0) read_tiles(first);
      body(first);
    }
  }

  // The one that starts at an input, counted from the region's first.
  JAXQ_INLINE Run run(int input) const {
    const int index = unsigned(input & (unpacker_.tile_k - 1)) / kRunK;
    return {*this, unpacker_.run(index), groups_.zeros(groups_.of(input)), index};
  }

 private:
  JAXQ_INLINE const uint32_t* tile_at(Corner corner, int offset, int across) const {
    const Weights& w = region_.weights;
    const int k_tile = min(corner.k + offset, w.k - 1) >> tile_shift_;
    const int64_t index = w.tile_index(region_.matrix, k_tile, region_.n_tile(corner, across));
    return w.codes + index * unpacker_.tile_words;
  }

  JAXQ_INLINE void read_tiles(int offset) {
    JAXQ_UNROLL
    for (int across = 0; across < kTiles; ++across) {
      const uint32_t* words = tile_at(region_.corner, offset, across);
      upcoming_[across] = reinterpret_cast<const char*>(tile_at(region_.next, offset, across));
      JAXQ_UNROLL
      for (int channel = 0; channel < kTileN; channel += kLanes) {
        unpacker_.read(words, channel, tiles_[(across * kTileN + channel) / kLanes]);
      }
    }
  }

  const Unpacker& unpacker_;
  const Region region_;
  const Groups<kVectors>& groups_;
  const int tile_shift_, quad_bytes_;
  const char* upcoming_[kTiles];
  Tile tiles_[kVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
