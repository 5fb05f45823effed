// Turns the buffers of attention over a cache into a checked problem.
#pragma once

#include "cuda/cached/problem.h"
#include "ffi/validate.h"

namespace jaxq {

// The operands are q, k and v; the cache's keys, values, key scales, value scales, lengths and
// counters; and the new lengths, the sinks, cos and sin. The results are the output; the keys,
// values, lengths, counters and any scales, which alias their operands; and the workspace.
ffi::ErrorOr<cuda::cached::Problem> parse_cached_attention(const Call& call,
                                                           const cuda::Device& device);

}  // namespace jaxq
