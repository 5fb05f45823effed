#include "cuda/plan.h"

#include <algorithm>

namespace jaxq::cuda {
namespace {

// Warps that keep a large GPU's memory busy: at the least, and comfortably.
constexpr int kFewestWarps = 1024, kWantedWarps = 1536;
// More slices in one block would only make its stages, and so the kernel's tail, longer.
constexpr int kMaxLogLocalSlices = 2;
constexpr int kMaxLogCluster = 3;
constexpr int kMaxLoaders = 3;
// Codes in flight per multiprocessor. More arrive out of order, and are then used late.
constexpr int kBytesInFlight = 64 * 1024;

// Depends on K, N and the architecture alone, since it fixes the order of summation.
void choose_slices(decode::Geometry& g, int n_tiles, int k, int architecture) {
  const int steps = ceil_div(k, decode::kStepK);
  auto wants_more = [&](int warps, int steps_each) {
    return (int64_t{n_tiles} << g.log_slices) < warps && (2 * steps_each << g.log_slices) <= steps;
  };
  // Two blocks that share K each read half of x, which matters at 16 tokens.
  g.log_slices = g.log_cluster = architecture >= 90 ? 1 : 0;
  while (g.log_local_slices() < kMaxLogLocalSlices &&
         (wants_more(kFewestWarps, 1) || wants_more(kWantedWarps, 8))) {
    ++g.log_slices;
  }
  // Large clusters are hard to place, so they are for matrices too narrow to fill the GPU.
  while (architecture >= 90 && g.log_cluster < kMaxLogCluster && wants_more(kFewestWarps / 2, 1)) {
    ++g.log_slices, ++g.log_cluster;
  }
}

decode::Geometry choose_geometry(const Workload& work, const decode::Footprint& footprint,
                                 const Device& device) {
  decode::Geometry g{};
  const int n_tiles = ceil_div(work.n, kTileN);
  choose_slices(g, n_tiles, work.k, device.architecture);

  // Every block reads its share of x, so take as few as will fill the GPU in whole waves.
  const int64_t clusters = std::max(1, device.multiprocessors >> g.log_cluster);
  const int64_t rows_per_sm = ceil_div(work.stack * n_tiles, clusters);
  const int max_rows = (decode::kMaxWarps - 1 - kMaxLoaders) >> g.log_local_slices();
  g.rows = std::min<int64_t>(n_tiles, ceil_div(rows_per_sm, ceil_div(rows_per_sm, max_rows)));

  const int step_bytes = g.consumers() * footprint.step_code_bytes;
  const int steps = ceil_div(work.k, decode::kStepK << g.log_slices);
  const int least_depth = work.m <= 2 ? 2 : work.m <= 8 ? 3 : 4;
  const int deepest = std::min(steps, std::clamp(kBytesInFlight / step_bytes, least_depth, 5));

  // While x is small, several blocks on a multiprocessor do better: they drift out of step.
  const bool converts = work.x_dtype == DType::kF32;
  for (int parts = 4; parts > 1 && work.m <= 2 && !converts; --parts) {
    if (g.rows % parts == 0 && g.consumers() >= 4 * parts) {
      g.rows /= parts;
      break;
    }
  }

  for (;; g.rows = ceil_div(g.rows, 2)) {
    const int shallowest = g.rows == 1 ? 1 : std::min(deepest, 3);
    for (g.depth = deepest; g.depth >= shallowest; --g.depth) {
      g.loaders = converts ? std::min(g.depth, kMaxLoaders) : g.depth > 2 ? 2 : 1;
      if (decode::Layout(g, footprint).bytes <= device.shared_bytes) return g;
    }
    if (g.rows == 1) return g;  // No GPU is this small, and the launch would say so.
  }
}

decode::Footprint footprint_of(const Workload& work) {
  const FormatInfo format = format_info(work.format);
  const bool small_groups = work.group_size != kPerChannel && work.group_size < decode::kStepK;
  return {int(std::max<int64_t>(work.m, 1)), 4 * format.tile_words * decode::kStepK / format.tile_k,
          small_groups ? decode::kStepK / 32 : 1, work.has_zeros, size_of(work.x_dtype)};
}

}  // namespace

Workload workload_of(const Matmul& matmul) {
  const Weights& w = matmul.weights;
  const int group_size = w.group_scales ? 1 << w.group_shift : kPerChannel;
  return {w.format, matmul.x_dtype, w.stack, matmul.m, w.n, w.k, group_size, w.zeros != nullptr};
}

Plan plan_matmul(const Workload& work, const Device& device) {
  if (work.m > decode::kMaxTokens) return {Kernel::kDequantize, {}, {}};
  const decode::Footprint footprint = footprint_of(work);
  return {Kernel::kDecode, footprint, choose_geometry(work, footprint, device)};
}

const char* kernel_name(Kernel kernel) {
  return kernel == Kernel::kDecode ? "decode" : "dequantize + dot";
}

std::string describe(const Plan& plan) {
  if (plan.kernel == Kernel::kDequantize) return "more than 16 tokens go to XLA's dot";
  return "up to 16 tokens are bound by reading the weights; K is summed in " +
         std::to_string(1 << plan.decode.log_slices) + " slices";
}

}  // namespace jaxq::cuda
