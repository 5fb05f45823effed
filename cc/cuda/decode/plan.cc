// Chooses the decode kernel's geometry.
#include <algorithm>

#include "cuda/plan.h"

namespace jaxq::cuda {
namespace {

// Warps that keep a large GPU's memory busy: at the least, and comfortably.
constexpr int kFewestWarps = 1024, kWantedWarps = 1536;
// Codes of 2 bits or fewer keep the arithmetic busy too, and that takes more warps.
constexpr int kNarrowStepBytes = 2 * kTileN * decode::kStepK / 8, kWantedWarpsIfNarrow = 2048;
// More slices in one block would only make its stages, and so the kernel's tail, longer.
constexpr int kMaxLogLocalSlices = 2;
constexpr int kMaxLogCluster = 3;
constexpr int kMaxLoaders = 3;
constexpr int kWideBits = 5;  // For each weight, with its scales.
// That a ragged call keeps busy. The true number depends on M, which the slices must not.
constexpr int64_t kUsualExperts = 8;
// Codes in flight per multiprocessor. More arrive out of order, and are then used late. With many
// tokens a stage stays longer in the ring.
constexpr int kBytesInFlightIfFew = 80 * 1024, kBytesInFlight = 112 * 1024;

// Depends on the format, K, N and the architecture alone, since it fixes the order of summation.
void choose_slices(decode::Geometry& g, int64_t n_tiles, int k, bool narrow, int architecture) {
  const int steps = ceil_div(k, decode::kStepK);
  auto wants_more = [&](int warps, int steps_each) {
    return (n_tiles << g.log_slices) < warps && (2 * steps_each << g.log_slices) <= steps;
  };
  // Two blocks that share K each read half of x, which matters at 16 tokens.
  g.log_slices = g.log_cluster = architecture >= 90 ? 1 : 0;
  while (g.log_local_slices() < kMaxLogLocalSlices &&
         (wants_more(kFewestWarps, 1) ||
          (narrow ? wants_more(kWantedWarpsIfNarrow, 2) : wants_more(kWantedWarps, 8)))) {
    ++g.log_slices;
  }
  // Large clusters are hard to place, so they are for matrices too narrow to fill the GPU.
  while (architecture >= 90 && g.log_cluster < kMaxLogCluster && wants_more(kFewestWarps / 2, 1)) {
    ++g.log_slices, ++g.log_cluster;
  }
}

decode::Geometry choose_geometry(const Workload& work, const decode::Footprint& footprint,
                                 const Plan& plan, const Device& device) {
  const bool encodes = plan.encodes_inputs;
  decode::Geometry g{};
  g.log_spans = plan.span == Span::kTiny ? 3 : plan.span == Span::kSmall ? 2 : 0;
  g.log_sides = work.gated;
  const int n_tiles = ceil_div(work.n, kTileN);
  const bool narrow = footprint.step_code_bytes <= kNarrowStepBytes;
  const int64_t experts = work.chosen   ? kUsualExperts
                          : work.ragged ? std::min(work.stack, kUsualExperts)
                                        : 1;
  choose_slices(g, n_tiles * experts << g.log_sides, work.k, narrow, device.architecture);

  // Every block reads its share of x, so take as few as will fill the GPU in whole waves.
  // Each further part may end in a cluster that is not full.
  const int64_t clusters = std::max(1, (device.multiprocessors >> g.log_cluster) - work.parts + 1);
  const int64_t batches = std::max<int64_t>(1, work.batches(decode::kMaxTokens));
  const int64_t rows_per_sm = ceil_div(batches * n_tiles, clusters);
  const int max_rows =
      (decode::kMaxWarps - 1 - kMaxLoaders) >> (g.log_sides + g.log_local_slices());
  g.rows = std::min<int64_t>(n_tiles, ceil_div(rows_per_sm, ceil_div(rows_per_sm, max_rows)));

  const int step_bytes = g.consumers() * footprint.step_code_bytes;
  const int steps = ceil_div(work.k, decode::kStepK << g.log_slices);
  const bool few = work.tokens_per_matrix() <= 2;
  // A deeper ring and a third loader keep memory busy while the loaders have more to do.
  const bool busy_loaders = encodes || work.fused || (narrow && steps > 4);
  const int in_flight = few ? kBytesInFlightIfFew : kBytesInFlight;
  const int wanted = std::clamp(in_flight / step_bytes, 3, 4) + busy_loaders;
  // Loaders cannot encode as fast as narrow codes arrive, but consumers encode the whole first lap.
  const int deepest = std::min(steps, narrow && encodes ? decode::kMaxDepth : wanted);
  const int scales = footprint.scale_bytes * (1 + footprint.has_zeros) * kTileN << g.log_spans;
  const bool wide = 8 * (footprint.step_code_bytes + scales) >= kWideBits * kTileN * decode::kStepK;
  const bool long_stages = !narrow && g.consumers() > 16 && (wide || g.log_spans > 0);
  const int loaders = busy_loaders || long_stages ? kMaxLoaders : 2;

  // While x is small, several blocks on a multiprocessor drift out of step and fill each other's
  // pauses. That pays for wide steps, and for experts.
  for (int blocks = 7;
       blocks > 1 && few && (wide || work.ragged || work.chosen) && !narrow && !encodes; --blocks) {
    if (g.rows % blocks == 0 && g.consumers() >= 4 * blocks) {
      g.rows /= blocks;
      break;
    }
  }

  for (;; g.rows = ceil_div(g.rows, 2)) {
    const int shallowest = g.rows == 1 ? 1 : std::min(deepest, 3);
    for (g.depth = deepest; g.depth >= shallowest; --g.depth) {
      g.loaders = std::min(g.depth, loaders);
      if (decode::Layout(g, footprint).bytes <= device.shared_bytes) return g;
    }
    if (g.rows == 1) return g;  // No GPU is this small, and the launch would say so.
  }
}

}  // namespace

void plan_decode(Plan& plan, const Workload& work, const Device& device) {
  const FormatInfo format = format_info(work.format);
  const bool quantized = work.activations != Activations::kFloat;
  const decode::Footprint footprint{int(std::clamp<int64_t>(work.m, 1, decode::kMaxTokens)),
                                    4 * format.tile_words * decode::kStepK / format.tile_k,
                                    format.scale_bytes,
                                    work.has_zeros,
                                    format.has_table,
                                    quantized && plan.span != Span::kAll,
                                    encoded_bits(plan.encoding) / 8,
                                    plan.span == Span::kAll ? 8 : 4};
  plan.decode = choose_geometry(work, footprint, plan, device);
  plan.decode_layout = {plan.decode, footprint};
}

}  // namespace jaxq::cuda
