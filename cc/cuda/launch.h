// The CUDA back end's entry points. They never allocate or synchronize, so graphs can hold them.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

namespace jaxq::cuda {

// Describes the current device. Fails if the kernels cannot be loaded on it.
cudaError_t current_device(Device& device);

// Each format's instance is compiled in a file of its own.
template <class Format>
cudaError_t launch_decode(const Matmul& matmul, const Plan& plan, const Device& device,
                          cudaStream_t stream);

cudaError_t launch_dequantize(const Dequantize& dequantize, cudaStream_t stream);

}  // namespace jaxq::cuda
