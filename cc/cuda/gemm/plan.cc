// Chooses a GEMM's tiles and schedule, by estimating the time of each.
#include <algorithm>
#include <limits>

#include "cuda/plan.h"

namespace jaxq::cuda {
namespace {

using gemm::Geometry;
using gemm::kGeneralShape;

int max_mma_tokens(const Plan& plan, int shape, const Device& device) {
  const int planes = planes_of(plan.encoding);
  return mma::max_tokens(shape, device.architecture, planes, encoded_bits(plan.encoding) / planes,
                         plan.span);
}

// What one stage holds.
struct Stage {
  int inputs, x_bytes, max_rows;
};

Stage stage_of(const Plan& plan, const Workload& work, const Device& device) {
  const int bits = encoded_bits(plan.encoding), planes = planes_of(plan.encoding);
  const Geometry& g = plan.gemm;
  if (plan.kernel == Kernel::kWgmma) {
    const wgmma::Shape shape = wgmma::kShapes[g.shape];
    const int inputs = wgmma::stage_inputs(shape.tokens, bits);
    return {inputs, g.tokens * inputs * bits / 8, shape.rows};
  }
  const int most_tokens = max_mma_tokens(plan, g.shape, device);
  const int inputs = mma::stage_inputs(most_tokens, format_info(work.format).tile_k, bits / planes);
  return {inputs, g.tokens * inputs * bits / 8, mma::kRows};
}

// A block's first stage arrives later the more that are asked for with it. A deeper ring pays for
// short stages, and to keep memory busy between an expert's short jobs.
int wanted_depth(const Plan& plan, const Workload& work, const Device& device) {
  if (plan.kernel == Kernel::kMma) return device.architecture >= 80 ? mma::kMaxDepth : 1;
  const int tokens = plan.gemm.tokens;
  return tokens > 128 ? wgmma::kMaxDepth : work.ragged && tokens <= 64 ? 5 : 4;
}

void lay_out(Plan& plan, const Workload& work, const Device& device) {
  const bool is_wgmma = plan.kernel == Kernel::kWgmma;
  const FormatInfo format = format_info(work.format);
  const Stage stage = stage_of(plan, work, device);
  Geometry& g = plan.gemm;
  gemm::Layout& layout = plan.gemm_layout;

  const bool grouped = work.group_size != kPerChannel;
  const int groups = grouped ? std::max(1, stage.inputs / work.group_size) : 1;
  const int scale_bytes = groups * stage.max_rows * kTileN * format.scale_bytes;
  const bool has_x_scales = plan.span != Span::kAll;
  layout.codes = stage.x_bytes;
  layout.scales =
      layout.codes + ceil_div(stage.inputs, format.tile_k) * g.rows * 4 * format.tile_words;
  layout.zeros = layout.scales + (grouped ? scale_bytes : 0);
  layout.x_scales = layout.zeros + (work.has_zeros ? scale_bytes : 0);
  const int alignment = is_wgmma ? 1024 : 128;  // The swizzle repeats every 1024 bytes.
  layout.stage_bytes =
      ceil_div(layout.x_scales + (has_x_scales ? 4 * groups * g.tokens : 0), alignment) * alignment;

  const int level_bytes = is_wgmma && format.has_table ? kSharedLevelsBytes : 0;
  const int control_bytes = is_wgmma ? wgmma::kControlBytes : 0;
  const int room = device.shared_bytes - level_bytes - control_bytes;
  g.depth = std::min(wanted_depth(plan, work, device), room / layout.stage_bytes);
  layout.levels = g.depth * layout.stage_bytes;
  layout.control = layout.levels + level_bytes;
  layout.bytes = layout.control + control_bytes;
}

// The tiles that a kernel has. Calls body(shape, tokens, rows) for each.
template <class Body>
void for_each_tile(const Plan& plan, const Workload& work, const Device& device, Body body) {
  constexpr int kChunk = gemm::kChunkTokens;
  if (plan.kernel == Kernel::kMma) {
    if (work.activations == Activations::kFloat && !device.has_wgmma) {
      body(mma::kOneChunkShape, kChunk, mma::kRows);
    }
    const int most = max_mma_tokens(plan, kGeneralShape, device);
    for (int tokens = kChunk; tokens <= most; tokens += kChunk)
      body(kGeneralShape, tokens, mma::kRows);
    return;
  }
  const bool is_bf16 = plan.encoding == Encoding::kBF16;
  for (int shape = 0; shape < int(std::size(wgmma::kShapes)); ++shape) {
    const int most = wgmma::kShapes[shape].tokens, most_rows = wgmma::kShapes[shape].rows;
    if (!wgmma::has_shape(shape, is_bf16, plan.span) || (most < kChunk && !work.ragged)) continue;
    // Where other shapes exist, they are faster than the general one.
    const int least = shape != kGeneralShape ? most : is_bf16 ? 3 * kChunk : kChunk;
    for (int tokens = least; tokens <= most; tokens += kChunk) {
      for (int rows = most_rows; rows > 0; rows -= 4) body(shape, tokens, rows);
    }
  }
}

// Cuts the work into jobs, given the tile, the peers and the most that K may be split.
void schedule(Plan& plan, const Workload& work, const Device& device) {
  Geometry& g = plan.gemm;
  const int64_t tiles = work.batches(g.tokens) * work.columns(kTileN * g.job_rows());
  const int resident = device.multiprocessors / g.peers;
  // The last wave's jobs wait for each other, so they must all fit at once.
  const int last_wave = work.ragged ? 0 : tiles % resident;
  g.split = last_wave ? std::min({g.split, resident / last_wave, ceil_div(work.k, kPadK)}) : 1;
  const int shared_tiles = g.split > 1 ? last_wave : 0;
  g.whole_jobs = tiles - shared_tiles;
  g.jobs = g.whole_jobs + shared_tiles * g.split;

  const int sum_bytes = plan.span == Span::kAll ? 4 * planes_of(plan.encoding) : 4;
  const int posted_tiles = ceil_div(g.tokens, gemm::kChunkTokens) * gemm::kChunkTokens / 8;
  g.mailbox_bytes =
      gemm::kFlagBytes + ceil_div(posted_tiles, g.split) * g.split * 8 * kTileN * sum_bytes;
}

// Sharing x spares L2 and power. In a short kernel, that does not repay a cluster's slower start.
void add_peers(Plan& plan, const Workload& work, const Device& device) {
  constexpr double kShortNanoseconds = 100'000;
  const Geometry alone = plan.gemm;
  if (plan.kernel != Kernel::kWgmma || work.ragged) return;
  if (!wgmma::kShapes[alone.shape].takes_peers() || plan.nanoseconds < kShortNanoseconds) return;
  plan.gemm.peers = 2;
  schedule(plan, work, device);
  const bool adds_work = plan.gemm.jobs * 2 != alone.jobs;
  if (adds_work || plan.gemm.exchange_bytes() > work.exchange_bytes) plan.gemm = alone;
}

}  // namespace

void plan_gemm(Plan& plan, const Workload& work, const Device& device) {
  Plan trial = plan;
  double least = std::numeric_limits<double>::infinity();
  for_each_tile(plan, work, device, [&](int shape, int tokens, int rows) {
    // Such a tile never wins, and leaving it out shortens the search.
    if (tokens > 3 * gemm::kChunkTokens && tokens >= 2 * work.m) return;
    trial.gemm = {shape, tokens, rows};
    lay_out(trial, work, device);
    if (trial.gemm.depth < (device.architecture >= 80 ? 2 : 1)) return;
    for (int split = 1; split <= gemm::kMaxSplit; ++split) {
      trial.gemm.split = split;
      schedule(trial, work, device);
      if (trial.gemm.split < split || trial.gemm.exchange_bytes() > work.exchange_bytes) break;
      if (const double time = estimate_gemm(trial, work, device); time < least) {
        least = time, plan = trial;
      }
    }
  });
  plan.nanoseconds = least;
  add_peers(plan, work, device);

  Geometry& g = plan.gemm;
  const bool is_wgmma = plan.kernel == Kernel::kWgmma;
  g.split_reciprocal = ceil_div(1 << 16, g.split);
  g.blocks =
      is_wgmma ? std::min<int64_t>(g.jobs, device.multiprocessors / g.peers) * g.peers : g.jobs;
  g.threads = is_wgmma ? 128 + 32 * g.rows : mma::kThreads;
  // Ragged batches are often short, and then load only the boxes that they have.
  g.box_tokens = !work.ragged ? g.tokens / g.peers : g.tokens % 32 ? 16 : 32;
  g.reads_once = work.tokens_per_matrix() <= g.tokens;
}

}  // namespace jaxq::cuda
