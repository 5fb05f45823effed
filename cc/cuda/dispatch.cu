// Launches the kernels that a plan names.
#include <algorithm>

#include "cuda/launch.h"

namespace jaxq::cuda {
namespace {

constexpr int64_t kMaxGridY = 65535;

// At most kMaxGridY matrices of the stack, from `first` on.
Matmul part_of(const Matmul& whole, int64_t first) {
  auto skip = [first](auto*& array, int64_t bytes_per_matrix) {
    using Pointer = std::remove_reference_t<decltype(array)>;
    if (array) array = Pointer(uintptr_t(array) + first * bytes_per_matrix);
  };
  Matmul part = whole;
  Weights& w = part.weights;
  w.stack = std::min(kMaxGridY, w.stack - first);
  if (w.codes) {
    const FormatInfo format = format_info(w.format);
    skip(w.codes, int64_t{4} * format.tile_words * w.k_tiles * w.n_tiles);
    skip(w.group_scales, int64_t{format.scale_bytes} * kTileN * w.groups * w.n_tiles);
  }
  skip(w.streams.codes, int64_t{2} * w.streams.length);
  skip(w.streams.starts, int64_t{4} * w.n);
  skip(w.streams.lows, int64_t{4} * w.n);
  skip(w.channel_scales, int64_t{4} * w.n);
  skip(w.zeros, int64_t{2} * kTileN * w.groups * w.n_tiles);
  skip(w.levels, 4 * w.levels_pitch);
  skip(part.x, part.m * w.k * size_of(part.x_dtype));
  skip(part.x_scale, part.one_x_scale ? 0 : 4 * part.m);
  skip(part.bias, int64_t{w.n} * size_of(part.bias_dtype));
  skip(part.out, part.m * w.n * size_of(part.out_dtype));
  return part;
}

cudaError_t launch_part(const Matmul& matmul, const Plan& plan, void* workspace,
                        const Device& device, cudaStream_t stream) {
  Problem problem{matmul, {}, static_cast<char*>(workspace)};
  if (plan.kernel == Kernel::kGather) return launch_gather(problem, plan, device, stream);
  if (plan.workspace_per_token > 0) {
    char* staged = problem.exchange + plan.gemm.exchange_bytes();
    if (auto error = stage_inputs(problem, plan.encoding, staged, device, stream)) return error;
  } else if (!plan.encodes_inputs) {
    const int64_t row_bytes = int64_t{matmul.weights.k} * size_of(matmul.x_dtype);
    problem.staged = {static_cast<const char*>(matmul.x), row_bytes, row_bytes};
  }
  return visit_decoder(matmul.weights.format, [&](auto tag) {
    return launch_tiled<typename decltype(tag)::Type>(problem, plan, device, stream);
  });
}

}  // namespace

cudaError_t launch_matmul(const Matmul& matmul, const Plan& plan, void* workspace,
                          const Device& device, cudaStream_t stream) {
  if (matmul.x_stack() <= kMaxGridY) return launch_part(matmul, plan, workspace, device, stream);
  for (int64_t first = 0; first < matmul.weights.stack; first += kMaxGridY) {
    const Matmul part = part_of(matmul, first);
    Plan its_plan = plan;
    if (plan.gemm.jobs) {
      Workload work = workload_of(part);
      work.exchange_bytes = plan.gemm.exchange_bytes();
      plan_gemm(its_plan, work, device);
    }
    if (auto error = launch_part(part, its_plan, workspace, device, stream)) return error;
  }
  return cudaSuccess;
}

}  // namespace jaxq::cuda
