// How the decode kernel divides its work and its shared memory.
#pragma once

#include <algorithm>

#include "cuda/encoding.h"

namespace jaxq::cuda::decode {

constexpr int kMaxTokens = 16, kTileTokens = 8;
constexpr int kMaxDepth = 7;
constexpr int kMaxStreamDepth = 3;  // Of a ring that the consumers fill themselves, before sm_90.

// A kernel's warps share the registers. It needs more to load without the copy engine, or for two
// planes of over 8 tokens. The code for cards after Hopper needs a few more.
JAXQ_INLINE constexpr int max_warps(int architecture, bool is_hopper, int planes, int tokens) {
  if (architecture < 90) return 16;
  return planes == 2 && tokens > 8 ? 20 : is_hopper ? 32 : 28;
}

// On Turing, a warp's registers hold no more than half of its slice's activations.
JAXQ_INLINE constexpr int min_rows(int architecture) { return architecture >= 80 ? 1 : 2; }

constexpr int kStepK = 128;  // The inputs that a warp multiplies at a time.

// A row is one tile of channels over all of K. Its steps are dealt in turn to `slices` warps,
// which are spread evenly over the blocks of a cluster. A stage holds one step for each warp.
struct Geometry {
  int log_slices;  // Fixes the order of summation, so it must not depend on M.
  int log_cluster;
  int log_spans;  // In a step. A span's inputs share their scales.
  int log_sides;  // 1 if a gate joins two matrices, whose like rows then stay together.
  int rows;       // Of each side, that a cluster works on.
  int depth;      // Stages in the ring. No more than a warp has steps.
  int loaders;  // Warps that take turns to load a stage's activations and scales. At most `depth`.
  // Whose activations the consumers encode at once. With loaders that is all the steps or none.
  int run_steps;

  JAXQ_INLINE int log_local_slices() const { return log_slices - log_cluster; }
  JAXQ_INLINE int log_stage_spans() const { return log_spans + log_local_slices(); }
  JAXQ_INLINE int span_inputs() const { return kStepK >> log_spans; }
  JAXQ_INLINE int consumers() const { return rows << (log_sides + log_local_slices()); }
  JAXQ_INLINE int warps() const { return (loaders ? 1 + loaders : 0) + consumers(); }
};

// What the sizes in shared memory depend on, besides the geometry.
struct Footprint {
  int tokens;
  int step_code_bytes;  // For one row.
  int scale_bytes;      // Of one scale.
  bool has_zeros, has_table, has_x_scales;
  int input_bytes;  // Of one activation, over all its planes.
  int sum_bytes;
};

// Byte offsets. Shared memory holds the barriers, the stages, any tables of levels, and what
// the end needs.
struct Layout {
  static constexpr int kSumBarrier = 0, kEpilogueBarrier = 8, kRingBarriers = 16;
  static constexpr int kPeaks = 16 * (1 + kMaxDepth);  // Each token's largest magnitude.
  static constexpr int kTokenScales = kPeaks + 4 * kMaxTokens;
  static constexpr int kStages = kTokenScales + 4 * kMaxTokens;
  static constexpr int kEpilogueBytes = 16;

  // In a stage, after the codes [K tile][side][row][tile]:
  int scales;    // [side][row][span][channel]
  int zeros;     // Likewise.
  int x_scales;  // [span][kMaxTokens]
  int x;         // [token][plane][input]
  int x_pitch;
  int stage_bytes;

  int levels;     // For each side.
  int epilogues;  // [side][row that this block finishes][channel]
  int partials;   // [row that this block finishes][token][side][slice][channel]
  int bytes;
  int encoded, encoded_bytes;  // The stages that hold x: those of a run, or else the ring's.

  Layout() = default;
  Layout(const Geometry& g, const Footprint& f) {
    const int scale_bytes = g.rows * kTileN * f.scale_bytes << (g.log_sides + g.log_stage_spans());
    scales = g.consumers() * f.step_code_bytes;
    zeros = scales + scale_bytes;
    const int weight_bytes = zeros + (f.has_zeros ? scale_bytes : 0);
    x_scales = g.run_steps ? 0 : weight_bytes;
    x = x_scales + (f.has_x_scales ? 4 * kMaxTokens << g.log_stage_spans() : 0);
    // The spare 16 bytes put the eight tokens of an ldmatrix in different banks.
    x_pitch = (kStepK * f.input_bytes << g.log_local_slices()) + 16;
    encoded_bytes = ceil_div(x + f.tokens * x_pitch, 128) * 128;
    stage_bytes = g.run_steps ? weight_bytes : encoded_bytes;
    const int ring_end = kStages + g.depth * stage_bytes;
    encoded = g.run_steps ? ring_end : kStages;
    const int stages_end = ring_end + g.run_steps * encoded_bytes;

    const int finished_rows = ceil_div(g.rows, 1 << g.log_cluster);
    const int partial_bytes =
        (finished_rows << (g.log_sides + g.log_slices)) * f.tokens * kTileN * f.sum_bytes;
    // Without a cluster, whose other blocks may end sooner, the partial sums reuse the stages.
    levels = g.loaders ? stages_end : std::max(stages_end, kStages + partial_bytes);
    epilogues = levels + (f.has_table ? kSharedLevelsBytes << g.log_sides : 0);
    const int epilogues_end = epilogues + (finished_rows * kTileN * kEpilogueBytes << g.log_sides);
    partials = g.loaders ? epilogues_end : kStages;
    bytes = epilogues_end + (g.loaders ? partial_bytes : 0);
  }
};

}  // namespace jaxq::cuda::decode
