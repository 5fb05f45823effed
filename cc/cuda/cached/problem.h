// How the work and the memory of attention over a cache are divided.
//
// The query heads that share a head of keys, over all new tokens, are that head's rows. A block
// takes a tile of rows, and some parts of the keys that they see.
#pragma once

#include <algorithm>

#include "cache.h"
#include "cuda/plan.h"

namespace jaxq::cuda::cached {

constexpr int kWarpRows = 16, kLargeTileRows = 64;
constexpr int kEnoughBlocks = 192;
constexpr int kMaxDecodeTokens = 16;  // More than this are appended by a launch of their own.
// For each head: the first counts a batch row's blocks, and each of the others a tile's parts.
constexpr int kCounters = kCacheCounters;
constexpr int kRecordHeader = 4;  // The floats that follow a row's sums: its peak and its total.

using Problem = CachedAttention;
using Plan = CachedAttention::Plan;

// It does not depend on the batch or the GPU, so neither does the order of a row's sums.
inline Plan plan_cached_attention(int tokens, int kv_heads, int group_heads, int head_dim,
                                  int capacity, int64_t window) {
  const int64_t rows = int64_t{tokens} * group_heads;
  Plan plan{rows <= kWarpRows ? kWarpRows : kLargeTileRows};
  plan.tiles = ceil_div(rows, plan.tile_rows);
  plan.least_part = 512;
  // Enough parts for one row of the batch to fill a GPU, unless merging them would take too long.
  plan.log_parts = plan.tiles >= kCounters ? 0 : rows <= kWarpRows ? 5 : 4;
  while (int64_t{kv_heads} * plan.tiles << plan.log_parts > kEnoughBlocks && plan.log_parts > 0)
    --plan.log_parts;
  const int64_t reach = window ? std::min<int64_t>(capacity, window + tokens) : capacity;
  plan.max_parts = std::clamp<int64_t>(ceil_div(reach, plan.least_part), 1, 1 << plan.log_parts);
  if (plan.max_parts > 1) plan.head_bytes = 4 * rows * plan.max_parts * (head_dim + kRecordHeader);
  return plan;
}

// A team has a warp for every 16 rows of the tile. In each round, each team takes a slab of keys.
//
// Shared memory holds the queries, and then a ring of slots for each team. A slot holds a slab or,
// at the end of a part, the team's records. Keys and values are swizzled, and queries padded.
struct Layout {
  int dim;  // 64, 128 or 256. A smaller head is filled up with zeros.
  int element_bytes;
  int tile_rows;

  JAXQ_INLINE constexpr int team_warps() const { return tile_rows / kWarpRows; }
  JAXQ_INLINE constexpr int teams() const { return team_warps() > 1 ? 1 : dim > 128 ? 4 : 8; }
  JAXQ_INLINE constexpr int threads() const { return 32 * team_warps() * teams(); }
  JAXQ_INLINE constexpr int slab_keys() const { return teams() > 1 ? 16 : dim > 128 ? 32 : 64; }

  JAXQ_INLINE constexpr int query_pitch() const { return 2 * dim + 16; }
  JAXQ_INLINE constexpr int rings() const { return tile_rows * query_pitch(); }
  JAXQ_INLINE constexpr int record_bytes() const { return 4 * (dim + kRecordHeader); }

  // Byte offsets in a slab, after the keys:
  JAXQ_INLINE constexpr int pitch() const { return dim * element_bytes; }
  JAXQ_INLINE constexpr int values() const { return slab_keys() * pitch(); }
  JAXQ_INLINE constexpr int key_scales() const { return 2 * values(); }
  JAXQ_INLINE constexpr int value_scales() const { return key_scales() + 4 * slab_keys(); }

  int slot_bytes(int rows) const {
    const int records = std::min(rows, tile_rows) * record_bytes();
    return ceil_div(std::max(value_scales() + 4 * slab_keys(), records), 128) * 128;
  }

  int bytes(int rows, int depth) const { return rings() + teams() * depth * slot_bytes(rows); }
};

}  // namespace jaxq::cuda::cached
