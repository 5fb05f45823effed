// Estimates how long a plan takes, so that the planner can compare plans.
//
// The figures are nanoseconds, fitted to 9000 timings on an H100: 15 matrices, 17 to 2048 tokens.
// The fastest estimate is within 1% of the fastest plan on average. Other cards borrow the figures.
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace jaxq::cuda {
namespace {

// Of one kernel's main loop. A step is kPadK inputs.
struct LoopCost {
  double decoding;   // A step of four rows.
  double per_token;  // Likewise.
  double latency;    // That a step adds to one warp's products, if other warps do not hide it.
  double start;      // Of the kernel.
};

LoopCost loop_cost(const Plan& plan, const Workload& work) {
  const bool floats = work.activations == Activations::kFloat;
  const bool general = plan.gemm.shape == gemm::kGeneralShape;
  if (plan.kernel == Kernel::kMma) {
    if (!floats) return {65, 2.2, 240, 3300};
    return general ? LoopCost{150, 3.8, 540, 2800} : LoopCost{180, 1.3, 200, 3000};
  }
  const bool overlaps = wgmma::kShapes[plan.gemm.shape].overlaps();
  if (plan.span != Span::kAll) {
    return overlaps ? LoopCost{65, 2.1, 410, 2350} : LoopCost{0, 3.5, 400, 2750};
  }
  if (!floats) return overlaps ? LoopCost{30, 1.17, 200, 2050} : LoopCost{85, 1.14, 270, 2200};
  if (overlaps) return {35, 2.37, plan.gemm.tokens <= 128 ? 80.0 : 150.0, 1650};
  return general ? LoopCost{85, 2.0, 400, 3100} : LoopCost{108, 1.6, 240, 2550};
}

constexpr double kBytesPerMultiprocessor = 23;  // In a nanosecond, if all of them read at once.

double bytes_per_weight(const Workload& work) {
  const FormatInfo format = format_info(work.format);
  return 4.0 * format.tile_words / (kTileN * format.tile_k);
}

// Two limits that are close hold each other up.
double soft_max(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

}  // namespace

double estimate_gemm(const Plan& plan, const Workload& work, const Device& device) {
  const gemm::Geometry& g = plan.gemm;
  const LoopCost loop = loop_cost(plan, work);
  const int64_t batches = work.likely_batches(g.tokens);
  // The general shapes skip the chunks that a short batch lacks.
  const int64_t tokens = work.ragged && g.shape == gemm::kGeneralShape
                             ? std::min<int64_t>(g.tokens, work.m / batches + gemm::kChunkTokens)
                             : g.tokens;
  const double products = loop.per_token * tokens;
  const double arithmetic =
      std::max(g.rows / 4 * (loop.decoding + products), loop.latency + products);
  // Tiles of other tokens find the weights in L2.
  const double reading = g.rows * kTileN * kPadK * bytes_per_weight(work) /
                         std::max<int64_t>(1, ceil_div(work.tokens_per_matrix(), g.tokens)) /
                         kBytesPerMultiprocessor;
  const double writing = 750 + 14.6 * tokens;
  const double exchanging = 2150 + (17.7 + 1.8 * g.rows) * g.tokens;

  const int steps = ceil_div(work.k, kPadK);
  const int64_t jobs = work.ragged ? batches * work.columns(kTileN * g.rows) : g.jobs;
  const int64_t full_waves = (g.split > 1 ? g.whole_jobs : jobs) / device.multiprocessors;
  const double last_wave = double(jobs) / device.multiprocessors - full_waves;
  double time = loop.start + full_waves * (steps * soft_max(arithmetic, reading) + writing);
  if (last_wave > 0) {
    time += ceil_div(steps, g.split) * soft_max(arithmetic, last_wave * reading);
    time += g.split > 1 ? exchanging : writing;
  }
  return time;
}

// Each batch of 16 tokens reads all of the weights, from L2.
double estimate_decode(const Workload& work, const Device& device) {
  const double weights = double(work.batches(decode::kMaxTokens)) * work.n * work.k;
  return 3600 + weights * (0.021 + 0.019 * bytes_per_weight(work)) / device.multiprocessors;
}

}  // namespace jaxq::cuda
