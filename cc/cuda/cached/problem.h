// A validated call of attention over a cache, and how its work and its memory are divided.
//
// The query heads that share a head of keys, over all new tokens, are that head's rows. A block
// takes a tile of rows, and some parts of the keys that they see.
#pragma once

#include <algorithm>

#include "cuda/plan.h"

namespace jaxq::cuda::cached {

enum class CacheFormat { kBF16, kF16, kInt8, kFp8 };

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kWarpRows = 16;
constexpr int kLargestHead = 256;
constexpr int kMaxDepth = 4;
constexpr int kMaxDecodeTokens = 16;  // More than this are appended by a launch of their own.
// For each head: the first counts a batch row's blocks, and each of the others a tile's.
constexpr int kCounters = 8;
constexpr int kRecordHeader = 4;  // The floats that follow a row's sums: its peak and its total.

struct Plan {
  int tile_rows;  // With kWarpRows the warps share out the keys, and otherwise the rows.
  int tiles;
  int least_part;  // Fewer keys than this are not worth the merging.
  int max_parts;
  int64_t head_bytes;  // Of the workspace, which holds records [row][part].
};

// It does not depend on the batch or the GPU, so neither does the order of a row's sums.
inline Plan plan_cached_attention(int tokens, int group_heads, int head_dim, int capacity,
                                  int64_t window) {
  const int64_t rows = int64_t{tokens} * group_heads;
  const bool few = rows <= kWarpRows;
  const int tile_rows = few ? kWarpRows : kWarps * kWarpRows, tiles = ceil_div(rows, tile_rows);
  const int least_part = few ? 256 : 512;
  const int64_t reach = window ? std::min<int64_t>(capacity, window + tokens) : capacity;
  // One block merges all of a tile's records.
  const int affordable = few ? 32 : tiles < kCounters ? 16 / tiles : 1;
  const int parts = std::clamp<int64_t>(ceil_div(reach, least_part), 1, affordable);
  return {tile_rows, tiles, least_part, parts,
          parts > 1 ? 4 * rows * parts * (head_dim + kRecordHeader) : 0};
}

// Byte offsets. Shared memory holds the queries and then a ring of stages, whose place each warp's
// records take when a part is done. Rows are padded so that eight of them lie in different banks.
struct Layout {
  int dim;  // 64, 128 or 256. A smaller head is filled up with zeros.
  int element_bytes;
  int tile_rows;

  JAXQ_INLINE constexpr int key_warps() const { return kWarps * kWarpRows / tile_rows; }
  JAXQ_INLINE constexpr int warp_keys() const { return key_warps() > 1 ? 16 : dim > 128 ? 32 : 64; }
  JAXQ_INLINE constexpr int stage_keys() const { return key_warps() * warp_keys(); }

  JAXQ_INLINE constexpr int query_pitch() const { return 2 * dim + 16; }
  JAXQ_INLINE constexpr int ring() const { return tile_rows * query_pitch(); }
  JAXQ_INLINE constexpr int record_bytes() const { return 4 * (dim + kRecordHeader); }

  // In a stage, after the keys:
  JAXQ_INLINE constexpr int pitch() const { return dim * element_bytes + 16; }
  JAXQ_INLINE constexpr int values() const { return stage_keys() * pitch(); }
  JAXQ_INLINE constexpr int key_scales() const { return 2 * values(); }
  JAXQ_INLINE constexpr int value_scales() const { return key_scales() + 4 * stage_keys(); }
  JAXQ_INLINE constexpr int stage_bytes() const { return value_scales() + 4 * stage_keys(); }

  int bytes(int depth) const {
    return ring() + std::max(depth * stage_bytes(), kWarps * kWarpRows * record_bytes());
  }
};

// Appends each batch row's new keys and values to the cache, and attends causally.
struct Problem {
  const void* q;  // [batch, tokens, kv_heads, group_heads, head_dim]
  const void* k;  // [batch, tokens, kv_heads, head_dim]
  const void* v;
  void* out;                   // As q.
  const int32_t* new_lengths;  // [batch], or null
  const void* sinks;           // [kv_heads, group_heads], or null
  const float* cos;            // [capacity or more, rotary_pairs]
  const float* sin;

  char* keys;  // [batch, kv_heads, capacity, head_dim]
  char* values;
  float* key_scales;  // [batch, kv_heads, capacity], for 8-bit formats
  float* value_scales;
  int32_t* lengths;    // [batch]
  uint32_t* counters;  // [batch, kv_heads, kCounters]. Zeros, before and after.
  float* workspace;

  int batch, tokens, kv_heads, group_heads, head_dim, capacity, rotary_pairs;
  int window;  // At most the capacity.
  float scale, softcap;
  DType dtype, sinks_dtype;
  CacheFormat format;
  Plan plan;
};

}  // namespace jaxq::cuda::cached
