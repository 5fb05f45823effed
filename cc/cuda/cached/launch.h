// The entry point of attention over a cache.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/cached/problem.h"

namespace jaxq::cuda::cached {

cudaError_t launch_cached_attention(const Problem& problem, const Device& device,
                                    cudaStream_t stream);

}  // namespace jaxq::cuda::cached
