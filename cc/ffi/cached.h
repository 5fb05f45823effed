// Turns the buffers of attention over a cache into a checked problem.
#pragma once

#include <vector>

#include "cache.h"
#include "cuda/plan.h"
#include "ffi/validate.h"

namespace jaxq {

struct CachedCall {
  struct Copy {
    void* target;
    const void* source;
    size_t bytes;
  };

  CachedAttention problem;
  // To be done first. In a loop that reads one stack and writes another, such as a scan over a
  // stack of caches, XLA hands over slices of both and drops the aliasing.
  std::vector<Copy> copies;
};

// The operands are q, k and v; the cache's keys, values, key scales, value scales, lengths and
// counters; and the new lengths, the sinks, cos and sin. The results are the output; and the keys,
// values, lengths, counters and any scales, which alias their operands.
ffi::ErrorOr<CachedCall> parse_cached_attention(const Call& call);

// For a GPU, where the last result is a workspace.
ffi::ErrorOr<CachedCall> parse_cached_attention(const Call& call, const cuda::Device& device);

}  // namespace jaxq
