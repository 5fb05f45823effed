// Launches the kernels of a layer of experts. Each but the first starts while the one before runs.
#include "cuda/experts/launch.h"

#include "cuda/experts/gate.cuh"
#include "cuda/experts/sort.cuh"
#include "cuda/experts/sum.cuh"

namespace jaxq::cuda::experts {

cudaError_t launch_sorted(const Layer& layer, const Planner& plan, const Device& device,
                          cudaStream_t stream) {
  auto multiply = [&](const Matmul& matmul) {
    Plan early = plan(matmul);
    return launch_matmul(matmul, early, layer.matmul_workspace, device, stream);
  };
  if (auto error = launch_sort(layer, device, stream)) return error;
  for (int i = 0; i < layer.up_count; ++i) {
    if (auto error = multiply(layer.ups[i])) return error;
  }
  if (auto error = launch_gate(layer, device, stream)) return error;
  if (auto error = multiply(layer.down)) return error;
  return launch_sum(layer, /*is_sorted=*/true, device, stream);
}

}  // namespace jaxq::cuda::experts
