// Turns the buffers of an attention call into a checked problem.
#pragma once

#include "cuda/attention/problem.h"
#include "ffi/validate.h"

namespace jaxq {

// The operands are q, k, v, the query lengths and the key lengths, of which the last two may be
// empty. The results are the output and the workspace.
ffi::ErrorOr<cuda::attention::Problem> parse_attention(const Call& call,
                                                       const cuda::Device& device);

}  // namespace jaxq
