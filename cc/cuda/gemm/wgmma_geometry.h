// How the wgmma kernel divides its work and its shared memory.
#pragma once

#include "cuda/encoding.h"

namespace jaxq::cuda::wgmma {

constexpr int kRows = 8;  // Tiles of channels in a block: one for each consumer warp.
constexpr int kChannels = kRows * kTileN;
constexpr int kLineBytes = 128;  // Of each token, in one copy and in four wgmmas.
constexpr int kMaxDepth = 8;
// Larger tiles have no registers to spare for finding a tile's expert or part.
constexpr int kMaxSearchTokens = 128;

// The lines in a stage. Short tiles need two to cover the cost of the barriers.
JAXQ_INLINE constexpr int stage_lines(int tokens, int input_bits) {
  return input_bits == 16 && tokens <= 128 ? 2 : 1;
}

JAXQ_INLINE constexpr int stage_inputs(int tokens, int input_bits) {
  return stage_lines(tokens, input_bits) * kLineBytes * 8 / input_bits;
}

struct Geometry {
  int tokens;  // In a tile: 32, 64, 128 or 256.
  int split;   // Blocks of a cluster that share one tile's K. If above 1, a block does one tile.
  int peers;  // Blocks of a cluster that share x, for neighbouring channels: 1, or 2 if K is whole.
  int depth;  // Stages in the ring.
  int blocks;

  JAXQ_INLINE int cluster() const { return split * peers; }
};

// Byte offsets. Shared memory holds the stages, any table of levels, the partial sums if K is
// split, and barriers.
struct Layout {
  // In a stage, after x [line][token][kLineBytes]:
  int codes;     // [K tile][row][tile]
  int scales;    // [group][channel]
  int zeros;     // Likewise.
  int x_scales;  // [group][token]
  int stage_bytes;

  int levels;
  int partials;  // [tile of 8 tokens that this block finishes][rank][thread][4]
  int barriers;  // For the partial sums, and then for the ring.
  int bytes;

  Layout() = default;

  // `lines`, `code_bytes`, `groups` and `scale_bytes` are those of a stage.
  Layout(const Geometry& g, int lines, int code_bytes, int groups, int scale_bytes, bool has_zeros,
         bool has_x_scales, bool has_table) {
    codes = lines * g.tokens * kLineBytes;
    scales = codes + code_bytes;
    zeros = scales + scale_bytes;
    x_scales = zeros + (has_zeros ? scale_bytes : 0);
    // The swizzle repeats every 1024 bytes.
    stage_bytes = ceil_div(x_scales + (has_x_scales ? 4 * groups * g.tokens : 0), 1024) * 1024;
    levels = g.depth * stage_bytes;
    partials = levels + (has_table ? kSharedLevelsBytes : 0);
    barriers = partials + (g.split > 1 ? 4 * g.tokens * kChannels : 0);
    bytes = barriers + 16 * (1 + g.depth);
  }
};

}  // namespace jaxq::cuda::wgmma
