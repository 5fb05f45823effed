// The part of a matrix that a kernel takes at a time, and its scales.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

// Regions are walked in slabs of this many inputs. Decoded ahead, more would crowd the L1 cache.
constexpr int kSlabK = 64;

// Where a region starts. `k` is a multiple of kDepth.
struct Corner {
  int channel, k;
};

// A few neighbouring channels of one matrix, by kDepth inputs or what is left of K.
struct Region {
  const Weights& weights;
  int64_t matrix;
  Corner corner;
  Corner next;  // Of the region to prefetch.

  JAXQ_INLINE int depth() const { return min(kDepth, weights.k - corner.k); }

  // The i-th tile across from a corner. Past N the last one stands in; its sums are never stored.
  JAXQ_INLINE int n_tile(Corner from, int i) const {
    return min(int(unsigned(from.channel) / kTileN) + i, weights.n_tiles - 1);
  }
};

// A block's regions are taken in the order of memory: across its channels, then down K.
JAXQ_INLINE Region region_at(const Weights& w, const Block& block, Corner corner, int channels) {
  Corner next{corner.channel + channels, corner.k};
  if (next.channel >= block.first_channel + block.channels) {
    next = {block.first_channel, corner.k + kDepth};
  }
  return {w, block.matrix, corner, next};
}

// The scales and zeros of a region that is kVectors vectors wide. Absent ones are 1 and 0.
template <int kVectors>
class Groups {
 public:
  static constexpr int kChannels = kVectors * kLanes, kTiles = kChannels / kTileN;
  static_assert(kChannels % kTileN == 0, "a region is made of whole tiles");
  static_assert(kChannelStep % kChannels == 0, "a block is made of whole regions");

  // Also prefetches those of the next region.
  JAXQ_NOINLINE explicit Groups(const Region& region) : shift_(region.weights.group_shift) {
    const Weights w = region.weights;
    const auto* scales = static_cast<const char*>(w.group_scales);
    const int scale_bytes = w.scale_type == ScaleType::kF16 ? 2 : 1;
    const int count = of((region.depth() - 1) | (kSlabK - 1)) + 1;
    for (int group = 0; group < count; ++group) {
      auto index = [&](Corner corner, int tile) {
        const int in_matrix = w.group_of(corner.k + (group << shift_));
        return w.group_index(region.matrix, in_matrix, region.n_tile(corner, tile));
      };
      JAXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = index(region.corner, v * kLanes / kTileN) + v * kLanes % kTileN;
        scales_[group][v] =
            scales ? load_scales(scales + at * scale_bytes, w.scale_type) : broadcast(1);
        zeros_[group][v] = w.zeros ? from_f16(load<Shorts>(w.zeros + at)) : Floats{};
      }
      JAXQ_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        if (scales) __builtin_prefetch(scales + index(region.next, tile) * scale_bytes);
        if (w.zeros) __builtin_prefetch(w.zeros + index(region.next, tile));
      }
    }
  }

  // The group of an input, both counted from the region's first.
  JAXQ_INLINE int of(int input) const { return input >> shift_; }

  // How many neighbouring inputs share a scale, up to `limit`.
  JAXQ_INLINE int depth(int limit) const { return int(min<int64_t>(int64_t{1} << shift_, limit)); }

  JAXQ_INLINE const Floats* scales(int group) const { return scales_[group]; }
  JAXQ_INLINE const Floats* zeros(int group) const { return zeros_[group]; }

 private:
  const int shift_;
  Floats scales_[kDepth / kSmallestGroup][kVectors], zeros_[kDepth / kSmallestGroup][kVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
