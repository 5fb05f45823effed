// How the decode kernel divides its work and its shared memory.
#pragma once

#include "cuda/encoding.h"

namespace jaxq::cuda::decode {

constexpr int kMaxTokens = 16;
constexpr int kMaxWarps = 32;
constexpr int kMaxDepth = 31;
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

  JAXQ_INLINE int log_local_slices() const { return log_slices - log_cluster; }
  JAXQ_INLINE int log_stage_spans() const { return log_spans + log_local_slices(); }
  JAXQ_INLINE int span_inputs() const { return kStepK >> log_spans; }
  JAXQ_INLINE int consumers() const { return rows << (log_sides + log_local_slices()); }
  JAXQ_INLINE int warps() const { return 1 + loaders + consumers(); }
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
  static constexpr int kSumBarrier = 0, kRingBarriers = 16;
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
  int partials;   // [row that this block finishes][side][slice][token][channel]
  int bytes;

  Layout() = default;
  Layout(const Geometry& g, const Footprint& f) {
    const int scale_bytes = g.rows * kTileN * f.scale_bytes << (g.log_sides + g.log_stage_spans());
    scales = g.consumers() * f.step_code_bytes;
    zeros = scales + scale_bytes;
    x_scales = zeros + (f.has_zeros ? scale_bytes : 0);
    x = x_scales + (f.has_x_scales ? 4 * kMaxTokens << g.log_stage_spans() : 0);
    // The spare 16 bytes put the eight tokens of an ldmatrix in different banks.
    x_pitch = (kStepK * f.input_bytes << g.log_local_slices()) + 16;
    stage_bytes = ceil_div(x + f.tokens * x_pitch, 128) * 128;
    levels = kStages + g.depth * stage_bytes;
    epilogues = levels + (f.has_table ? kSharedLevelsBytes << g.log_sides : 0);
    const int finished_rows = ceil_div(g.rows, 1 << g.log_cluster);
    partials = epilogues + (finished_rows * kTileN * kEpilogueBytes << g.log_sides);
    bytes = partials +
            (finished_rows << (g.log_sides + g.log_slices)) * f.tokens * kTileN * f.sum_bytes;
  }
};

}  // namespace jaxq::cuda::decode
