// The entry point of a whole layer of experts.
#pragma once

#include <functional>

#include "cuda/experts/problem.h"
#include "cuda/launch.h"

namespace jaxq::cuda::experts {

// Gives the plan of a ragged matmul, which must fit the layer's `matmul_workspace`.
using Planner = std::function<Plan(const Matmul&)>;

// Sorts the rows by expert, so that each expert is read once. Throws what `plan` throws.
cudaError_t launch_sorted(const Layer& layer, const Planner& plan, const Device& device,
                          cudaStream_t stream);

}  // namespace jaxq::cuda::experts
