// Walks down a region's tiles, unpacking them and prefetching those of the next region.
#pragma once

#include "cpu/region.h"
#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// A region that is kVectors vectors wide, one slab at a time. Runs count from the slab's first.
template <class Unpacker, int kVectors>
class Strip {
  using Decoder = typename Unpacker::Decoder;
  static constexpr int kTiles = Groups<kVectors>::kTiles;
  static_assert(Decoder::kTileK % kSlabK == 0, "a tile is made of whole slabs");
  static_assert(kDepth % Decoder::kTileK == 0, "a region is made of whole tiles");

 public:
  using Order = typename Unpacker::Order;
  static constexpr bool kDecodesWholeRuns = Unpacker::kDecodesWholeRuns;
  static constexpr int kSlabRuns = kSlabK / Order::kRunK;

  JAXQ_INLINE Strip(const Unpacker& unpacker, const Region& region)
      : unpacker_(unpacker),
        depth_(region.depth()),
        pitch_(int64_t{region.operands.weights.n_tiles} * Decoder::kTileWords) {
    JAXQ_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      auto tile_at = [&](Corner corner) {
        return region.operands.template codes<Decoder>(corner.k, corner.channel + i * kTileN);
      };
      words_[i] = tile_at(region.corner), upcoming_[i] = tile_at(region.next);
    }
  }

  // Calls body(first input) for each slab, in order. The last may reach past K, into the padding.
  template <class Body>
  JAXQ_INLINE void for_each_slab(Body body) {
    for (int first = 0; first < depth_; first += kSlabK) {
      first_run_ = unsigned(first) % Decoder::kTileK / Order::kRunK;
      if (first_run_ == 0) read_tiles(first != 0);
      body(first);
    }
  }

  // level - zero. Taking zero * sum(x) off afterwards would be cheaper, but cancels badly.
  JAXQ_INLINE Floats unscaled(int vector, int run, int i, const Floats* zeros) const {
    const Floats level = unpacker_.level(tiles_[vector], in_tile(run), i);
    return Unpacker::kZeros ? level - zeros[vector] : level;
  }

  // Fetches a run's share of the next region. Whole tiles at once would stall on memory.
  template <int kCount = kVectors>
  JAXQ_INLINE void prefetch(int run, int first_vector = 0) const {
    constexpr int kRunBytes = 4 * Decoder::kTileWords * Order::kRunK / Decoder::kTileK;
    JAXQ_UNROLL
    for (int channel = 0; channel < kCount * kLanes; channel += kTileN) {
      const uint32_t* tile = upcoming_[(first_vector * kLanes + channel) / kTileN];
      __builtin_prefetch(reinterpret_cast<const char*>(tile) + in_tile(run) * kRunBytes);
    }
  }

 private:
  JAXQ_INLINE int in_tile(int run) const {
    return Decoder::kTileK == kSlabK ? run : first_run_ + run;
  }

  JAXQ_INLINE void read_tiles(bool step_down) {
    JAXQ_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      if (step_down) words_[i] += pitch_, upcoming_[i] += pitch_;
      unpacker_.read(words_[i], tiles_ + i * kTileVectors);
    }
  }

  const Unpacker& unpacker_;
  const int depth_;
  const int64_t pitch_;  // From a tile to the one below it.
  int first_run_ = 0;    // The slab's, in its tile.
  const uint32_t *words_[kTiles], *upcoming_[kTiles];
  typename Unpacker::Tile tiles_[kVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
