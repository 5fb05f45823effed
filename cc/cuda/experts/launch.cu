// Launches the kernels of a layer of experts. Each but the first starts while the one before runs.
#include "cuda/experts/gate.cuh"
#include "cuda/experts/launch.h"
#include "cuda/experts/sort.cuh"
#include "cuda/experts/sum.cuh"

namespace jaxq::cuda::experts {
namespace {

// With this many experts for each row, evenly routed, one row in nine reads an expert again.
constexpr int kExpertsPerUnsortedRow = 4;

// `matmul` for rows that each choose their expert. `rows_per_token` of them read one row of x.
FusedMatmul by_choice(const Layer& layer, const Matmul& matmul, const void* x, int rows_per_token) {
  FusedMatmul fused{};
  fused.count = 1, fused.choices = layer.routing.choices, fused.rows_per_token = rows_per_token;
  fused.parts[0] = matmul;
  fused.parts[0].x = x, fused.parts[0].group_sizes = nullptr;
  return fused;
}

// The gate's and the up product as one call that also joins them, if a fused matmul can do that.
std::optional<FusedMatmul> gated_call(const Layer& layer) {
  if (layer.gating.limit > 0 || layer.up_count == 1) return std::nullopt;
  const Weights &a = layer.ups[0].weights, &b = layer.ups[1].weights;
  if (a.format != b.format || a.group_shift != b.group_shift || !a.zeros != !b.zeros) {
    return std::nullopt;
  }
  FusedMatmul fused = by_choice(layer, layer.ups[0], layer.x, layer.routing.top);
  fused.parts[1] = by_choice(layer, layer.ups[1], layer.x, layer.routing.top).parts[0];
  fused.count = 2, fused.gate = layer.gating.gate;
  fused.parts[0].out = fused.parts[1].out = const_cast<void*>(layer.down.x);
  return fused;
}

}  // namespace

cudaError_t launch_sorted(const Layer& layer, const Planner& plan, const Device& device,
                          cudaStream_t stream) {
  auto multiply = [&](const Matmul& matmul) {
    Plan early = plan(matmul);
    early.starts_early = true;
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

bool needs_no_sort(const Layer& layer, const Device& device) {
  const Routing& routing = layer.routing;
  return device.architecture >= 80 && layer.dtype() == DType::kBF16 &&
         layer.down.activations == Activations::kFloat &&
         (routing.tokens == 1 || routing.rows() <= routing.experts / kExpertsPerUnsortedRow);
}

cudaError_t launch_unsorted(const Layer& layer, const Device& device, cudaStream_t stream) {
  auto multiply = [&](const FusedMatmul& fused, bool starts_early) {
    Plan plan = plan_fused_matmul(fused, device);
    plan.starts_early = starts_early;
    return launch_fused_matmul(fused, plan, nullptr, device, stream);
  };
  if (const auto gated = gated_call(layer)) {
    if (auto error = multiply(*gated, false)) return error;
  } else {
    for (int i = 0; i < layer.up_count; ++i) {
      const FusedMatmul up = by_choice(layer, layer.ups[i], layer.x, layer.routing.top);
      if (auto error = multiply(up, i > 0)) return error;
    }
    if (auto error = launch_gate(layer, device, stream)) return error;
  }
  if (auto error = multiply(by_choice(layer, layer.down, layer.down.x, 1), true)) return error;
  return launch_sum(layer, /*is_sorted=*/false, device, stream);
}

}  // namespace jaxq::cuda::experts
