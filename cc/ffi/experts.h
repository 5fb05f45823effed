// Turns the buffers of an FFI call into a checked layer of experts.
#pragma once

#include "cuda/experts/problem.h"
#include "ffi/validate.h"

namespace jaxq {

// The operands are x, the choices and their weights, and then five for each matrix: its weights as
// in every call, and its bias. The matrices are down, the gate's, and up unless the gate's has its
// channels too. The attributes of their schemes are "format0", "group_size0" and so on. The last
// result is the workspace.
ffi::ErrorOr<cuda::experts::Layer> parse_expert_mlp(const Call& call);

}  // namespace jaxq
