// Chooses a GEMM's tiles and schedule, by estimating the cycles of each.
#include <algorithm>
#include <limits>

#include "cuda/plan.h"

namespace jaxq::cuda {
namespace {

using gemm::Geometry;

int planes_of(Encoding encoding) { return encoding == Encoding::kInt16 ? 2 : 1; }

// What one stage holds.
struct Stage {
  int inputs, x_bytes, max_rows;
};

Stage stage_of(const Plan& plan, const Workload& work) {
  const int bits = encoded_bits(plan.encoding), tokens = plan.gemm.tokens;
  if (plan.kernel == Kernel::kWgmma) {
    const wgmma::Shape shape = wgmma::kShapes[plan.gemm.shape];
    const int inputs = wgmma::stage_inputs(shape.tokens, bits);
    return {inputs, tokens * inputs * bits / 8, shape.rows};
  }
  const int tile_k = format_info(work.format).tile_k;
  const int inputs =
      mma::stage_inputs(plan.gemm.shape ? 32 : 64, tile_k, bits / planes_of(plan.encoding));
  return {inputs, tokens * mma::x_pitch(inputs, bits), mma::kRows};
}

void lay_out(Plan& plan, const Workload& work, const Device& device) {
  const bool is_wgmma = plan.kernel == Kernel::kWgmma;
  const FormatInfo format = format_info(work.format);
  const Stage stage = stage_of(plan, work);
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
  const int deepest = is_wgmma ? wgmma::kMaxDepth : device.architecture >= 80 ? mma::kMaxDepth : 1;
  g.depth = std::min(g.depth ? std::min(g.depth, deepest) : deepest,
                     (device.shared_bytes - level_bytes - control_bytes) / layout.stage_bytes);
  layout.levels = g.depth * layout.stage_bytes;
  layout.control = layout.levels + level_bytes;
  layout.bytes = layout.control + control_bytes;
}

double estimate_cycles(const Plan& plan, const Workload& work, const Device& device) {
  const Geometry& g = plan.gemm;
  const double waves =
      ceil_div(g.whole_jobs * g.peers, device.multiprocessors) + (g.split > 1 ? 1.0 / g.split : 0);
  const double lines = work.k / 64.0;
  return waves * lines * std::max(350.0, 0.5 * g.rows * g.tokens) + (g.split > 1 ? 5000 : 0);
}

}  // namespace

void complete_gemm(Plan& plan, const Workload& work, const Device& device) {
  Geometry& g = plan.gemm;
  const bool is_wgmma = plan.kernel == Kernel::kWgmma;
  const int64_t tiles = work.batches(g.tokens) * work.columns(kTileN * g.job_rows());
  const int resident = device.multiprocessors / g.peers;
  // The last wave's jobs wait for each other, so they must all fit at once.
  const int last_wave = work.ragged ? 0 : tiles % resident;
  g.split = last_wave ? std::min({g.split, resident / last_wave, ceil_div(work.k, kPadK)}) : 1;
  const int shared_tiles = g.split > 1 ? last_wave : 0;
  g.split_reciprocal = ceil_div(1 << 16, g.split);
  g.whole_jobs = tiles - shared_tiles;
  g.jobs = g.whole_jobs + shared_tiles * g.split;

  g.blocks = is_wgmma ? std::min<int64_t>(g.jobs, resident) * g.peers : g.jobs;
  g.threads = is_wgmma ? 128 + 32 * g.rows : mma::kThreads;
  const int sum_bytes = plan.span == Span::kAll ? 4 * planes_of(plan.encoding) : 4;
  const int posted_tiles = ceil_div(g.tokens, gemm::kChunkTokens) * gemm::kChunkTokens / 8;
  g.mailbox_bytes =
      gemm::kFlagBytes + ceil_div(posted_tiles, g.split) * g.split * 8 * kTileN * sum_bytes;
  // Ragged batches are often short, and then load only the boxes that they have.
  g.box_tokens = work.ragged ? std::min(gemm::kChunkTokens, g.tokens) : g.tokens / g.peers;
  g.reads_once = work.tokens_per_matrix() <= g.tokens;
  lay_out(plan, work, device);
}

void plan_gemm(Plan& plan, const Workload& work, const Device& device) {
  const bool is_wgmma = plan.kernel == Kernel::kWgmma;
  const int most_tokens =
      is_wgmma ? 128 : mma::max_tokens(0, device.architecture, planes_of(plan.encoding), plan.span);

  Plan trial = plan;
  double least = std::numeric_limits<double>::infinity();
  for (int tokens : {32, 64, 96, 128, 256}) {
    for (int rows : {16, 12, 8, 4}) {
      const bool exists = !is_wgmma ? rows == mma::kRows : tokens <= 128 || rows == 8;
      if (!exists || tokens > most_tokens) continue;
      for (int split = 1; split <= gemm::kMaxSplit; ++split) {
        trial.gemm = {0, tokens, rows, 1, split};
        complete_gemm(trial, work, device);
        if (trial.gemm.split < split || trial.gemm.exchange_bytes() > work.exchange_bytes) break;
        if (trial.gemm.depth < (device.architecture >= 80 ? 2 : 1)) break;
        if (const double cycles = estimate_cycles(trial, work, device); cycles < least) {
          least = cycles, plan = trial;
        }
      }
    }
  }
}

}  // namespace jaxq::cuda
