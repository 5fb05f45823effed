// The part of a matrix that a kernel takes at a time, and its scales.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

// Regions are walked in slabs of this many inputs. Decoded ahead, more would crowd the L1 cache.
constexpr int kSlabK = 64;

// Where a region starts. `channel` counts from the block's first, and `k` is a multiple of kDepth.
struct Corner {
  int channel, k;
};

// A few neighbouring channels of a block, by kDepth inputs or what is left of K.
struct Region {
  const Operands& operands;
  Corner corner;
  Corner next;  // Of the region to prefetch.

  JAXQ_INLINE int depth() const { return min(kDepth, operands.weights.k - corner.k); }
};

// Calls body(region) for the block's regions of `channels` each that start at input k. Across the
// block and then down K is the order of memory.
template <class Body>
JAXQ_INLINE void for_each_region(const Operands& operands, int k, int channels, Body body) {
  for (int channel = 0; channel < operands.block.channels; channel += channels) {
    const bool is_last = channel + channels >= operands.block.channels;
    const int k_below = k + kDepth < operands.weights.k ? k + kDepth : k;
    const Corner next = is_last ? Corner{0, k_below} : Corner{channel + channels, k};
    body(Region{operands, {channel, k}, next});
  }
}

// The scales and zeros of a region that is kVectors vectors wide. Absent scales are 1.
template <int kVectors>
class Groups {
 public:
  static constexpr int kChannels = kVectors * kLanes, kTiles = kChannels / kTileN;
  static_assert(kChannels % kTileN == 0, "a region is made of whole tiles");
  static_assert(kChannelStep % kChannels == 0, "a block is made of whole regions");

  JAXQ_NOINLINE explicit Groups(const Region& region)
      : shift_(region.operands.weights.group_shift) {
    const Weights& w = region.operands.weights;
    const Reader reader(region, of((region.depth() - 1) | (kSlabK - 1)) + 1);
    if (w.zeros) reader.template read<ScaleType::kF16>(w.zeros, zeros_);
    if (!w.group_scales) {
      for (Floats& scale : scales_[0]) scale = broadcast(1);
    } else if (w.scale_type == ScaleType::kF16) {
      reader.template read<ScaleType::kF16>(w.group_scales, scales_);
    } else if (w.scale_type == ScaleType::kE8m0) {
      reader.template read<ScaleType::kE8m0>(w.group_scales, scales_);
    } else {
      reader.template read<ScaleType::kE4m3>(w.group_scales, scales_);
    }
  }

  // The group of an input, both counted from the region's first.
  JAXQ_INLINE int of(int input) const { return input >> shift_; }

  // How many neighbouring inputs of a slab share a scale.
  JAXQ_INLINE int depth_in_slab() const { return int(min(1u << shift_, unsigned{kSlabK})); }

  JAXQ_INLINE const Floats* scales(int group) const { return scales_[group]; }
  JAXQ_INLINE const Floats* zeros(int group) const { return zeros_[group]; }  // If there are any.

 private:
  using Table = Floats[kDepth / kSmallestGroup][kVectors];

  // Reads a region's share of the group scales or the zeros, and prefetches the next region's.
  class Reader {
   public:
    JAXQ_INLINE Reader(const Region& region, int groups)
        : groups_(groups),
          last_(region.operands.weights.groups - 1 -
                region.operands.weights.group_of(region.corner.k)),
          pitch_(int64_t{region.operands.weights.n_tiles} * kTileN),
          next_(region.operands.group_index(region.next.k, region.next.channel)) {
      JAXQ_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        first_[tile] =
            region.operands.group_index(region.corner.k, region.corner.channel + tile * kTileN);
      }
    }

    template <ScaleType kType>
    JAXQ_INLINE void read(const void* array, Table& table) const {
      constexpr int kBytes = kType == ScaleType::kF16 ? 2 : 1;
      JAXQ_KEEP_LOOP
      for (int group = 0; group < groups_; ++group) {
        // The padding past K takes the last group's.
        const char* row = static_cast<const char*>(array) + min(group, last_) * pitch_ * kBytes;
        JAXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = first_[v * kLanes / kTileN] + v * kLanes % kTileN;
          table[group][v] = load_scales<kType>(row + at * kBytes);
        }
        JAXQ_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          __builtin_prefetch(row + (next_ + tile * kTileN) * kBytes);
        }
      }
    }

   private:
    const int groups_, last_;
    const int64_t pitch_, next_;
    int64_t first_[kTiles];
  };

  const int shift_;
  Table scales_, zeros_;
};

}  // namespace jaxq::cpu::JAXQ_ISA
