// The entry points of a whole layer of experts. They throw what the planners throw.
#pragma once

#include <functional>

#include "cuda/experts/problem.h"
#include "cuda/launch.h"

namespace jaxq::cuda::experts {

// Gives the plan of a ragged matmul, which must fit the layer's `matmul_workspace`.
using Planner = std::function<Plan(const Matmul&)>;

// Sorts the rows by expert, so that each expert is read once.
cudaError_t launch_sorted(const Layer& layer, const Planner& plan, const Device& device,
                          cudaStream_t stream);

// Whether launch_unsorted can run the layer, and so few rows share an expert that it should.
bool needs_no_sort(const Layer& layer, const Device& device);

// Each row reads its own expert.
cudaError_t launch_unsorted(const Layer& layer, const Device& device, cudaStream_t stream);

}  // namespace jaxq::cuda::experts
