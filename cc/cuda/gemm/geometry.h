// How the GEMMs divide their work and their shared memory.
#pragma once

#include "cuda/encoding.h"

namespace jaxq::cuda {
namespace gemm {

constexpr int kChunkTokens = 32;  // A tile's tokens are multiplied in whole chunks.
constexpr int kMaxSplit = 8;
constexpr int kFlagBytes = 128;  // Of a mailbox in the exchange.

// Each kernel is compiled for a few shapes of tile. This one takes any whole number of chunks.
constexpr int kGeneralShape = 0;

// A job is one tile of the result. The last tiles would leave some of the GPU idle, so each of them
// is `split` jobs, which share out K.
struct Geometry {
  int shape;         // Which of the kernel's instances runs.
  int tokens, rows;  // Of a tile. A row is 16 channels.
  int peers = 1;     // Blocks of a cluster that share x, for neighbouring tiles of one job.
  int split = 1;
  unsigned whole_jobs, jobs;
  unsigned split_reciprocal;

  int blocks, threads;
  int depth;          // Stages in the ring.
  int mailbox_bytes;  // For one row of a split job.
  int box_tokens;     // That wgmma's loaders copy at a time.
  bool reads_once;    // Whether most weights meet only one tile of tokens.

  JAXQ_INLINE int job_rows() const { return rows * peers; }
  // Exact below 2^13. A true division would delay a block's first copy.
  JAXQ_INLINE unsigned divide_by_split(unsigned value) const {
    return value * split_reciprocal >> 16;
  }
  int64_t exchange_bytes() const {
    return int64_t{mailbox_bytes} * job_rows() * (jobs - whole_jobs);
  }
};

// Byte offsets. Shared memory holds the stages, and for wgmma a table of levels and barriers.
struct Layout {
  // In a stage, after x:
  int codes;     // [K tile][row][tile]
  int scales;    // [group][channel of the widest tile]
  int zeros;     // Likewise.
  int x_scales;  // [group][token]
  int stage_bytes;

  int levels;
  int control;
  int bytes;
};

}  // namespace gemm

// A stage holds x as [line][token][kLineBytes].
namespace wgmma {

constexpr int kLineBytes = 128;  // Of each token, in one copy and in four wgmmas.
constexpr int kMaxDepth = 6, kQueuedJobs = 4, kControlBytes = 512;

// The activations that a shape is compiled for.
constexpr int kForBF16 = 1, kForUnscaledSums = 2, kForScaledSums = 4, kForAll = -1;

// The largest tile that a kernel's registers hold.
struct Shape {
  int tokens, rows;
  int users;

  // Whether there is room to decode one line while the one before is multiplied.
  constexpr bool overlaps() const { return rows <= 8; }
  // Whether x is so much of a stage that two blocks gain by sharing it.
  constexpr bool takes_peers() const { return tokens > 128; }
};

// Every shape for all activations would double the build. And a tile of 256 tokens would leave no
// registers for their scales.
constexpr Shape kShapes[] = {{128, 16, kForAll}, {256, 8, kForBF16 | kForUnscaledSums},
                             {16, 16, kForBF16}, {32, 16, kForBF16},
                             {64, 16, kForBF16}, {128, 8, kForBF16 | kForScaledSums},
                             {176, 8, kForBF16}, {192, 8, kForScaledSums}};
constexpr int kMaxTokens = 256;

constexpr bool has_shape(int shape, bool is_bf16, Span span) {
  const int users = kShapes[shape].users;
  if (is_bf16) return users & kForBF16;
  if (span == Span::kSmall) return users == kForAll;
  return users & (span == Span::kScaled ? kForScaledSums : kForUnscaledSums);
}

// Short tiles need two lines to cover the cost of the barriers.
JAXQ_INLINE constexpr int stage_lines(int tokens, int input_bits) {
  return input_bits == 16 && tokens <= 128 ? 2 : 1;
}

JAXQ_INLINE constexpr int stage_inputs(int tokens, int input_bits) {
  return stage_lines(tokens, input_bits) * kLineBytes * 8 / input_bits;
}

}  // namespace wgmma

// A stage holds x as [token][plane][input], swizzled.
namespace mma {

constexpr int kWarps = 8, kWarpRows = 2, kRows = kWarps * kWarpRows, kThreads = 32 * kWarps;
constexpr int kMaxDepth = 6;
constexpr int kStaggeredDepth = 4;  // From here on, half of the warps run half a stage behind.

// For float activations. Hopper has wgmma for those, so its code leaves this shape out.
constexpr int kOneChunkShape = 1;

// Further sums take the registers of half the tokens, as do Turing's loads.
JAXQ_INLINE constexpr int max_tokens(int shape, int architecture, int planes, int plane_bits,
                                     Span span) {
  if (shape == kOneChunkShape) return gemm::kChunkTokens;
  if (architecture < 80) return planes == 2 || (span == Span::kSmall && plane_bits == 8) ? 32 : 64;
  return planes == 1 && span == Span::kAll ? 128 : 64;
}

// With one chunk of tokens, it takes a longer stage to cover the cost of the barrier.
JAXQ_INLINE constexpr int stage_inputs(int tokens, int tile_k, int plane_bits) {
  return plane_bits == 16 && tokens > gemm::kChunkTokens ? tile_k : 128;
}

}  // namespace mma
}  // namespace jaxq::cuda
