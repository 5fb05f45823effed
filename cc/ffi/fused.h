// Turns the buffers of a fused matmul into a checked problem.
#pragma once

#include "ffi/validate.h"
#include "fusion.h"

namespace jaxq {

// The operands are each part's weights and bias, and then x, the gain and the residual. The
// attributes "first_channels" and "channels" give each part's range of its matrix. On a GPU the
// last result is the workspace. On a CPU the attribute "activations" is as a matmul's.
ffi::ErrorOr<FusedMatmul> parse_fused_matmul(const Call& call);

}  // namespace jaxq
