// A validated call of attention over a cache, as every back end receives it.
#pragma once

#include <cstdint>

#include "problem.h"

namespace jaxq {

enum class CacheFormat { kBF16, kF16, kInt8, kFp8, kF32 };

constexpr int kLargestCachedHead = 256;
constexpr int kCacheCounters = 8;

// Appends each batch row's new keys and values to the cache, and attends causally.
struct CachedAttention {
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
  uint32_t* counters;  // [batch, kv_heads, kCacheCounters]. Zeros, before and after.
  float* workspace;    // For a GPU, as are the counters and group_inverse.

  int batch, tokens, kv_heads, group_heads, head_dim, capacity, rotary_pairs;
  int window;              // At most the capacity.
  uint32_t group_inverse;  // 2^31 / group_heads + 1, since a kernel divides slowly.
  float scale, softcap;
  DType dtype, sinks_dtype;
  CacheFormat format;

  // How a GPU divides the work: see cuda/cached/problem.h.
  struct Plan {
    int tile_rows;  // kWarpRows or kLargeTileRows.
    int tiles;
    int least_part;      // Fewer keys than this are not worth the merging.
    int log_parts;       // That the keys are cut into, if none is then too small.
    int max_parts;       // For a cache of this capacity.
    int64_t head_bytes;  // Of the workspace, which holds records [row][part].
  } plan;
};

}  // namespace jaxq
