// Chooses the wgmma kernel's tile and schedule, by estimating the cycles of each.
#include <algorithm>
#include <limits>

#include "cuda/plan.h"

namespace jaxq::cuda {
namespace {

using wgmma::Geometry;

int64_t count_tiles(const Workload& work, const Geometry& g) {
  return work.batches(g.tokens) * ceil_div(work.n, wgmma::kChannels * g.peers) * g.peers;
}

// The constants were fitted on Hopper.
double estimate_cycles(const Workload& work, int input_bits, const Geometry& g,
                       const Device& device) {
  // Clusters of four cannot use the last few multiprocessors of each group.
  const int slots = g.split == 4 ? device.multiprocessors * 10 / 11 : device.multiprocessors;
  const double waves = ceil_div(count_tiles(work, g), std::max(1, slots / g.split));
  const double lines = ceil_div(int64_t{work.k} * input_bits / 8, wgmma::kLineBytes * g.split);
  // The second term is the power limit, which large tiles run into.
  const double line = std::max(2.9 * g.tokens + 290, 4.6 * g.tokens);
  const double epilogue = 16.0 * g.tokens + (g.split > 1 ? 4000 : 0);
  return waves * (lines * line + epilogue);
}

}  // namespace

void plan_wgmma(Plan& plan, const Workload& work, const Device& device) {
  const int input_bits = encoded_bits(plan.encoding);
  const bool scales_spans = plan.span == Span::kScaled || plan.span == Span::kSmall;

  Geometry& best = plan.wgmma;
  double least = std::numeric_limits<double>::infinity();
  for (int tokens : {256, 128, 64, 32}) {
    if (scales_spans && tokens != 128 && tokens != 64) continue;
    if ((work.ragged || work.parts > 1) && tokens > wgmma::kMaxSearchTokens) continue;
    for (int split : {1, 2, 4}) {
      if (work.ragged && split > 1) continue;
      if (split > 1 &&
          (tokens > 128 || split > ceil_div(work.k, wgmma::stage_inputs(tokens, input_bits))))
        continue;
      const Geometry g{tokens, split, 1};
      if (const double cycles = estimate_cycles(work, input_bits, g, device); cycles < least) {
        least = cycles, best = g;
      }
    }
  }
  // Sharing x saves the power that limits long runs. It costs a little time in a single wave.
  const bool many_tiles = count_tiles(work, best) > device.multiprocessors;
  if (many_tiles && best.split == 1 && best.tokens >= 128 && work.n > wgmma::kChannels) {
    best.peers = 2;
  }

  const int64_t tiles = count_tiles(work, best);
  const int resident = device.multiprocessors / best.peers * best.peers;
  best.blocks = best.split > 1 ? tiles * best.split : std::min<int64_t>(tiles, resident);

  const FormatInfo format = format_info(work.format);
  const int stage_k = wgmma::stage_inputs(best.tokens, input_bits);
  const int code_bytes = ceil_div(stage_k, format.tile_k) * wgmma::kRows * 4 * format.tile_words;
  const bool grouped = work.group_size != kPerChannel;
  const int groups = grouped ? std::max(1, stage_k / work.group_size) : work.has_zeros;
  for (best.depth = wgmma::kMaxDepth;; --best.depth) {
    plan.wgmma_layout = {best,
                         wgmma::stage_lines(best.tokens, input_bits),
                         code_bytes,
                         groups,
                         groups * wgmma::kChannels * format.scale_bytes,
                         work.has_zeros,
                         grouped && scales_spans,
                         format.has_table};
    if (plan.wgmma_layout.bytes <= device.shared_bytes || best.depth == 2) break;
  }
}

}  // namespace jaxq::cuda
