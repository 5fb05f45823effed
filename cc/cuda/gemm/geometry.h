// How the GEMMs divide their work and their shared memory.
#pragma once

#include "cuda/encoding.h"

namespace jaxq::cuda {
namespace gemm {

constexpr int kChunkTokens = 32;  // A tile's tokens are multiplied in whole chunks.
constexpr int kMaxSplit = 8;
constexpr int kFlagBytes = 128;  // Of a mailbox in the exchange.

// A job is one tile of the result. The last tiles would leave some of the GPU idle, so each of them
// is `split` jobs, which share out K.
struct Geometry {
  int tokens, rows;  // Of a tile. A row is 16 channels.
  int peers = 1;     // Blocks of a cluster that share x, for neighbouring tiles of one job.
  int split = 1;
  unsigned whole_jobs, jobs;
  unsigned split_reciprocal;

  int blocks, threads;
  int depth;          // Stages in the ring.
  int mailbox_bytes;  // For one row of a split job.
  int outbox_chunks;  // Of a job, that wgmma may hand to the copy engine.
  bool reads_once;    // Whether most weights meet only one tile of tokens.

  JAXQ_INLINE int job_rows() const { return rows * peers; }
  // Exact below 2^13. A true division would delay a block's first copy.
  JAXQ_INLINE unsigned divide_by_split(unsigned value) const { return value * split_reciprocal >> 16; }
  int64_t exchange_bytes() const { return int64_t{mailbox_bytes} * job_rows() * (jobs - whole_jobs); }
};

// Byte offsets. Shared memory holds the stages, and for wgmma an outbox, a table of levels
// and barriers.
struct Layout {
  // In a stage, after x:
  int codes;     // [K tile][row][tile]
  int scales;    // [group][channel of the widest tile]
  int zeros;     // Likewise.
  int x_scales;  // [group][token]
  int stage_bytes;

  int outbox;  // [row][chunk]
  int levels;
  int control;
  int bytes;
};

}  // namespace gemm

// A stage holds x as [line][token][kLineBytes].
namespace wgmma {

constexpr int kLineBytes = 128;  // Of each token, in one copy and in four wgmmas.
constexpr int kMaxDepth = 12, kQueuedJobs = 4, kControlBytes = 512;
constexpr int kOutboxChunkBytes = 2 * kTileN * gemm::kChunkTokens;

// The registers hold a wide tile, of up to 128 tokens by 16 rows, or a tall one of 256 by 8.
constexpr int kWideTokens = 128, kTallTokens = 256;
JAXQ_INLINE constexpr int max_rows(int tokens) { return tokens <= kWideTokens ? 16 : 8; }

// Short tiles need two lines to cover the cost of the barriers.
JAXQ_INLINE constexpr int stage_lines(int tokens, int input_bits) {
  return input_bits == 16 && tokens <= kWideTokens ? 2 : 1;
}

JAXQ_INLINE constexpr int stage_inputs(int tokens, int input_bits) {
  return stage_lines(tokens, input_bits) * kLineBytes * 8 / input_bits;
}

}  // namespace wgmma

// A stage holds x as [token][plane][input].
namespace mma {

constexpr int kWarps = 8, kWarpRows = 2, kRows = kWarps * kWarpRows, kThreads = 32 * kWarps;
constexpr int kMaxDepth = 6;

// Further sums take the registers of half the tokens, as do Turing's loads.
JAXQ_INLINE constexpr int max_tokens(int architecture, int planes, Span span) {
  return architecture >= 80 && planes == 1 && span == Span::kAll ? 128 : 64;
}

JAXQ_INLINE constexpr int stage_inputs(int tile_k, int plane_bits) {
  return plane_bits == 16 ? tile_k : 128;
}

// The spare 16 bytes put the eight tokens of an ldmatrix in different banks.
JAXQ_INLINE constexpr int x_pitch(int inputs, int input_bits) {
  return inputs * input_bits / 8 + 16;
}

}  // namespace mma
}  // namespace jaxq::cuda
