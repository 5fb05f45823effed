// The CUDA back end's entry points. They never allocate or synchronize, so graphs can hold them.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/plan.h"
#include "cuda/staged.h"

namespace jaxq::cuda {

// Describes the current device. Fails if the kernels cannot be loaded on it.
cudaError_t current_device(Device& device);

// Runs a plan. `workspace` has the size that the plan asks for, and may hold anything.
cudaError_t launch_matmul(const Matmul& matmul, const Plan& plan, void* workspace,
                          const Device& device, cudaStream_t stream);

// Likewise, for a plan from plan_fused_matmul.
cudaError_t launch_fused_matmul(const FusedMatmul& fused, const Plan& plan, void* workspace,
                                const Device& device, cudaStream_t stream);

cudaError_t launch_dequantize(const Dequantize& dequantize, cudaStream_t stream);

// launch_dequantize for sub1.
cudaError_t launch_scatter(const Dequantize& dequantize, cudaStream_t stream);

// What the matmuls are made of. Each decoder's instances of the templates are compiled on their
// own.

// Encodes x into the workspace, and points `problem.staged` there.
cudaError_t stage_inputs(Problem& problem, Encoding encoding, void* workspace, const Device& device,
                         cudaStream_t stream);
cudaError_t launch_gather(const Problem&, const Plan&, const Device&, cudaStream_t);
template <class Decoder>
cudaError_t launch_tiled(const Problem&, const Plan&, const Device&, cudaStream_t);
template <class Decoder>
cudaError_t launch_fused(const FusedProblem&, const Plan&, const Device&, cudaStream_t);

}  // namespace jaxq::cuda
