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

// Without loaders: the warps that keep a multiprocessor busy, the most slices that help, and the
// steps that are done sooner with only one in flight.
constexpr int kStreamWarps = 11, kMaxLogStreamSlices = 3, kFewSteps = 4;
constexpr int kRowsThatRepayX = 6;  // In a block that reads several tokens.

decode::Geometry begin_geometry(const Workload& work, const Plan& plan) {
  decode::Geometry g{};
  g.log_spans = plan.span == Span::kTiny ? 3 : plan.span == Span::kSmall ? 2 : 0;
  g.log_sides = work.gated;
  return g;
}

// Over all the matrices that a call is likely to read.
int64_t busy_rows(const Workload& work) {
  const int64_t experts = work.chosen   ? kUsualExperts
                          : work.ragged ? std::min(work.stack, kUsualExperts)
                                        : 1;
  return ceil_div(work.n, kTileN) * experts << work.gated;
}

// Every block reads its share of x, so take as few as will fill the GPU in whole waves.
int choose_rows(const Workload& work, const decode::Geometry& g, int max_rows,
                const Device& device) {
  const int n_tiles = ceil_div(work.n, kTileN);
  // Each further part may end in a cluster that is not full.
  const int64_t clusters = std::max(1, (device.multiprocessors >> g.log_cluster) - work.parts + 1);
  const int64_t batches = std::max<int64_t>(1, work.batches(decode::kMaxTokens));
  const int64_t rows_per_sm = ceil_div(batches * n_tiles, clusters);
  return std::min<int64_t>(n_tiles, ceil_div(rows_per_sm, ceil_div(rows_per_sm, max_rows)));
}

// Among as many blocks as divide them evenly, and leave each a warp for every scheduler.
void share_out_rows(decode::Geometry& g, int fewest_rows) {
  for (int blocks = 7; blocks > 1; --blocks) {
    if (g.rows % blocks == 0 && g.rows >= fewest_rows * blocks && g.consumers() >= 4 * blocks) {
      g.rows /= blocks;
      return;
    }
  }
}

// Depends on the format, K and N alone, since it fixes the order of summation.
void choose_slices(decode::Geometry& g, int64_t n_tiles, int k, bool narrow) {
  const int steps = ceil_div(k, decode::kStepK);
  auto wants_more = [&](int warps, int steps_each) {
    return (n_tiles << g.log_slices) < warps && (2 * steps_each << g.log_slices) <= steps;
  };
  // Two blocks that share K each read half of x, which matters at 16 tokens.
  g.log_slices = g.log_cluster = 1;
  while (g.log_local_slices() < kMaxLogLocalSlices &&
         (wants_more(kFewestWarps, 1) ||
          (narrow ? wants_more(kWantedWarpsIfNarrow, 2) : wants_more(kWantedWarps, 8)))) {
    ++g.log_slices;
  }
  // Large clusters are hard to place, so they are for matrices too narrow to fill the GPU.
  while (g.log_cluster < kMaxLogCluster && wants_more(kFewestWarps / 2, 1)) {
    ++g.log_slices, ++g.log_cluster;
  }
}

// For cards with clusters and a copy engine.
decode::Geometry choose_ring(const Workload& work, const decode::Footprint& footprint,
                             const Plan& plan, const Device& device) {
  const bool encodes = plan.encodes_inputs;
  decode::Geometry g = begin_geometry(work, plan);
  const bool narrow = footprint.step_code_bytes <= kNarrowStepBytes;
  choose_slices(g, busy_rows(work), work.k, narrow);
  const int max_rows = (plan.max_warps - 1 - kMaxLoaders) >> (g.log_sides + g.log_local_slices());
  g.rows = choose_rows(work, g, max_rows, device);

  const int step_bytes = g.consumers() * footprint.step_code_bytes;
  const int steps = ceil_div(work.k, decode::kStepK << g.log_slices);
  const bool few = work.tokens_per_matrix() <= 2;
  // A deeper ring and a third loader keep memory busy while the loaders have more to do.
  const bool busy_loaders = encodes || work.fused || (narrow && steps > 4);
  // The ring must also last until x is encoded.
  const int in_flight = few && !encodes ? kBytesInFlightIfFew : kBytesInFlight;
  const int wanted = std::clamp(in_flight / step_bytes, 3, 4) + busy_loaders;
  const int deepest = std::min({steps, wanted, decode::kMaxDepth});
  const int scales = footprint.scale_bytes * (1 + footprint.has_zeros) * kTileN << g.log_spans;
  const bool wide = 8 * (footprint.step_code_bytes + scales) >= kWideBits * kTileN * decode::kStepK;
  const bool long_stages = !narrow && g.consumers() > 16 && (wide || g.log_spans > 0);
  const int loaders = busy_loaders || long_stages ? kMaxLoaders : 2;

  // While x is small, several blocks on a multiprocessor drift out of step and fill each other's
  // pauses. That pays for wide steps, and for experts.
  if (few && (wide || work.ragged || work.chosen) && !narrow && !encodes) share_out_rows(g, 1);

  const bool may_encode_at_once = encodes && footprint.tokens <= decode::kTileTokens;
  for (;; g.rows = ceil_div(g.rows, 2)) {
    const int shallowest = g.rows == 1 ? 1 : std::min(deepest, 3);
    for (g.depth = deepest; g.depth >= shallowest; --g.depth) {
      g.loaders = std::min(g.depth, loaders);
      for (int run_steps : {may_encode_at_once ? steps : 0, 0}) {
        g.run_steps = run_steps;
        if (decode::Layout(g, footprint).bytes <= device.shared_bytes) return g;
      }
    }
    if (g.rows == 1) return g;  // No GPU is this small, and the launch would say so.
  }
}

// The most slices that leave room for 16 tokens, of those that help to fill the GPU. They fix the
// order of summation, so they do not depend on M.
int choose_stream_slices(decode::Geometry g, decode::Footprint footprint, int64_t n_tiles, int k,
                         const Device& device) {
  footprint.tokens = decode::kMaxTokens;
  const int64_t wanted = int64_t{kStreamWarps} * device.multiprocessors;
  while (g.log_slices < kMaxLogStreamSlices && n_tiles << g.log_slices < wanted &&
         decode::kStepK << g.log_slices < k) {
    ++g.log_slices;
    if (decode::Layout(g, footprint).bytes > device.shared_bytes) return g.log_slices - 1;
  }
  return g.log_slices;
}

// For cards whose consumers load for themselves.
decode::Geometry choose_streams(const Workload& work, const decode::Footprint& footprint,
                                const Plan& plan, const Device& device) {
  const bool has_ring = device.architecture >= 80;
  const int fewest_rows = decode::min_rows(device.architecture), shallowest = has_ring ? 2 : 1;
  decode::Geometry g = begin_geometry(work, plan);
  g.rows = fewest_rows, g.depth = shallowest;
  g.log_slices = choose_stream_slices(g, footprint, busy_rows(work), work.k, device);
  const int steps = ceil_div(work.k, decode::kStepK << g.log_slices);
  g.run_steps = plan.encodes_inputs;
  auto room = [&] { return device.shared_bytes - decode::Layout(g, footprint).bytes; };

  g.rows = plan.max_warps >> (g.log_sides + g.log_slices);
  while (g.rows > fewest_rows && room() < 0) --g.rows;
  g.rows = std::max(fewest_rows, choose_rows(work, g, g.rows, device));

  // Several blocks on a multiprocessor fill each other's pauses, but each reads x for itself.
  const bool lone = work.tokens_per_matrix() <= 1;
  if (!plan.encodes_inputs) share_out_rows(g, lone ? fewest_rows : kRowsThatRepayX >> g.log_sides);

  if (has_ring && steps > kFewSteps) {
    g.depth = decode::kMaxStreamDepth;
    if (room() < 0) g.depth = shallowest;
  }
  if (plan.encodes_inputs) {
    g.run_steps = std::min(steps, 1 + room() / decode::Layout(g, footprint).encoded_bytes);
  }
  return g;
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
  plan.max_warps = decode::max_warps(device.architecture, device.has_wgmma,
                                     planes_of(plan.encoding), footprint.tokens);
  const auto choose = device.architecture >= 90 ? choose_ring : choose_streams;
  plan.decode = choose(work, footprint, plan, device);
  plan.decode_layout = {plan.decode, footprint};
}

}  // namespace jaxq::cuda
