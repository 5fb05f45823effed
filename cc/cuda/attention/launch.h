// Attention's entry point, and its parts.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/attention/problem.h"

namespace jaxq::cuda::attention {

// Fills the workspace, and then runs the plan's kernel.
cudaError_t launch_attention(const Problem& problem, const Device& device, cudaStream_t stream);

cudaError_t prepare(const Problem& problem, const Device& device, cudaStream_t stream);

}  // namespace jaxq::cuda::attention
