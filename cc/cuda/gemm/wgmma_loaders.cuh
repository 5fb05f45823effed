// The wgmma kernel's first warpgroup: one warp finds the block's jobs, and three fill its ring.
#pragma once

#include <cuda.h>

#include "cuda/gemm/groups.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

namespace jaxq::cuda::wgmma {

using gemm::Job;

constexpr int kLoaders = 3, kFirstConsumer = 4;  // Warps.

struct Params : gemm::Params {
  CUtensorMap x;  // Bytes [stack * m][row]. A box is kLineBytes of `box_tokens` tokens.
};

// What a block's warps coordinate through.
struct Control {
  Job jobs[kQueuedJobs];
  uint64_t job_barriers[kQueuedJobs][2], stage_barriers[kMaxDepth][2];
};
static_assert(sizeof(Control) <= kControlBytes, "the layout must have room for it");

struct Block {
  const Params& params;
  uint32_t shared;

  __device__ int peer() const { return blockIdx.x & (params.geometry.peers - 1); }

  __device__ uint32_t control(int offset) const { return shared + params.layout.control + offset; }
  __device__ Ring queue() const { return {control(offsetof(Control, job_barriers)), kQueuedJobs}; }
  __device__ Job& job(const Ring& at) const {
    return static_cast<Job*>(__cvta_shared_to_generic(control(0)))[at.slot];
  }

  __device__ Ring ring() const {
    return {control(offsetof(Control, stage_barriers)), params.geometry.depth};
  }
  __device__ uint32_t stage(const Ring& at) const {
    return shared + at.slot * params.layout.stage_bytes;
  }

  // For a whole warp. The job stays in shared memory, and so takes no registers.
  template <class Body>
  __device__ void for_each_job(Body body) const {
#pragma unroll 1
    for (Ring at = queue();; at.advance()) {
      at.wait_full();
      if (ptx::uniform(job(at).batch.tokens <= 0)) return;
      body(job(at));
      __syncwarp();
      at.release();
    }
  }
};

// The rows that a job loads. A peer's tile may lie wholly past N, and the last row then stands in.
struct RowsToLoad {
  int first, count;

  __device__ RowsToLoad(const Block& block, const Job& job, const Operands& operands)
      : first(min(job.first_row, operands.rows() - 1)),
        count(min(block.params.geometry.rows, operands.rows() - first)) {}
};

// A job without tokens ends the queue. In a ragged call, all later ones have none either.
__device__ __forceinline__ Job nth_job(const Block& block, unsigned n) {
  const gemm::Geometry& g = block.params.geometry;
  const unsigned index = (blockIdx.x + n * gridDim.x) >> (g.peers - 1);
  return index < g.jobs ? gemm::find_job(block.params, index, block.peer()) : Job{};
}

// Memory would idle until the barriers are ready, so this also sends for the job's first weights.
template <class Decoder>
__device__ __forceinline__ void queue_first_job(const Block& block) {
  constexpr int kPrefetchedTiles = 256 / Decoder::kTileK;
  if (block.params.parts[0].group_sizes) ptx::wait_for_previous_kernel();
  const Job job = nth_job(block, 0);
  if (!ptx::elect_one()) return;
  block.job(block.queue()) = job;
  if (!job.batch.has_product()) return;
  const Operands operands = job.operands(block.params);
  const RowsToLoad rows(block, job, operands);
  if (operands.weights.group_scales) {
    ptx::prefetch_to_l2(operands.group_scales<Decoder>(job.first_input, rows.first),
                        rows.count * kTileN * Decoder::kScaleBytes);
  }
  const int first_tile = unsigned(job.first_input) / Decoder::kTileK;
  const uint32_t* codes = operands.codes<Decoder>(first_tile, rows.first);
#pragma unroll 1
  for (int i = 0; i < min(kPrefetchedTiles, operands.weights.k_tiles - first_tile); ++i) {
    ptx::prefetch_to_l2(codes, rows.count * 4 * Decoder::kTileWords);
    codes += int64_t{operands.weights.n_tiles} * Decoder::kTileWords;
  }
}

__device__ __forceinline__ void queue_later_jobs(const Block& block) {
  Ring at = block.queue();
#pragma unroll 1
  for (unsigned n = 1;; ++n) {
    const bool last = ptx::uniform(block.job(at).batch.tokens <= 0);
    if (ptx::elect_one()) ptx::arrive(at.full());
    if (last) return;
    at.advance();
    const Job job = nth_job(block, n);
    at.wait_empty();
    if (ptx::elect_one()) block.job(at) = job;
    __syncwarp();
  }
}

// Where a stage reaches past K, the last tile stands in: it meets only zeros of x.
template <class Decoder, int kStageK>
__device__ __forceinline__ void load_codes(const Block& block) {
  constexpr int kTileBytes = 4 * Decoder::kTileWords, kTiles = ceil_div(kStageK, Decoder::kTileK);
  const gemm::Geometry& g = block.params.geometry;
  const auto reuse = g.reads_once ? ptx::Reuse::kOnce : ptx::Reuse::kNormal;
  const unsigned last_tile = block.params.parts[0].weights.k_tiles - 1;

  Ring ring = block.ring();
  block.for_each_job([&](const Job& job) {
    if (ptx::uniform(!job.batch.has_product())) return;
    const Operands operands = job.operands(block.params);
    const RowsToLoad rows(block, job, operands);
    const unsigned row_pitch = operands.weights.n_tiles;
    const uint32_t* codes = operands.codes<Decoder>(0, rows.first);
#pragma unroll 1
    for (unsigned k = job.first_input, end = job.end_input; k < end; k += kStageK, ring.advance()) {
      ring.wait_empty();
      if (!ptx::elect_one()) continue;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const unsigned k_tile = min(k / Decoder::kTileK + i, last_tile);
        ptx::copy_bulk(block.stage(ring) + block.params.layout.codes + i * g.rows * kTileBytes,
                       codes + uint64_t{k_tile} * row_pitch * Decoder::kTileWords,
                       rows.count * kTileBytes, ring.full(), reuse);
      }
      ptx::arrive_expecting(ring.full(), kTiles * rows.count * kTileBytes);
    }
  });
}

__device__ __forceinline__ bool has_groups(const Weights& w) { return w.group_scales || w.zeros; }

// For a whole warp: a stage's groups are many short runs, too slow for the copy engine to be given.
template <class Decoder, class Groups, int kStageK>
__device__ __forceinline__ void load_groups(const Block& block) {
  constexpr int kGroupLanes = Groups::kGroupBytes / 16;
  const Weights& w = block.params.parts[0].weights;
  const gemm::Layout& layout = block.params.layout;
  const int lane = threadIdx.x % 32, byte = lane % kGroupLanes * 16;

  Ring ring = block.ring();
  block.for_each_job([&](const Job& job) {
    if (!job.batch.has_product() || !has_groups(w)) return;
    const Operands operands = job.operands(block.params);
    const RowsToLoad rows(block, job, operands);
    const int groups = byte < rows.count * kTileN * Decoder::kScaleBytes ? Groups::count(w) : 0;
    const char* scales = operands.group_scales<Decoder>(0, rows.first) + byte;
    const char* zeros = operands.zeros(0, rows.first) + byte;
    const unsigned pitch = operands.group_pitch<Decoder>();
#pragma unroll 1
    for (int k = job.first_input, end = job.end_input; k < end; k += kStageK, ring.advance()) {
      ring.wait_empty();
#pragma unroll 1
      for (int i = lane / kGroupLanes; i < groups; i += 32 / kGroupLanes) {
        const uint64_t source =
            uint64_t{unsigned(min((k >> w.group_shift) + i, w.groups - 1))} * pitch;
        const uint32_t target = block.stage(ring) + i * Groups::kGroupBytes + byte;
        if (w.group_scales) ptx::copy_async(target + layout.scales, scales + source);
        if (has_zeros<Decoder>(w)) ptx::copy_async(target + layout.zeros, zeros + source);
      }
      ptx::arrive_after_copies(ring.full());
    }
  });
  ptx::wait_all_copies();
}

// Peers take turns at the boxes, and the copy engine delivers each to both of them. The scales of
// kScaledTokens tokens go a word at a time, since a ragged batch starts at any token.
template <class Groups, int kStageK, int kLines, int kScaledTokens>
__device__ __forceinline__ void load_inputs(const Block& block) {
  const Params& params = block.params;
  const gemm::Geometry& g = params.geometry;
  const Weights& w = params.parts[0].weights;
  const int box = g.box_tokens, lane = threadIdx.x % 32;

  Ring ring = block.ring();
  block.for_each_job([&](const Job& job) {
    if (!job.batch.has_product()) return;
    const Operands operands = job.operands(params);
    const gemm::InputScales scales(operands, lane);
    const int row = operands.token_row(), tokens = operands.batch.tokens;
    int loaded = box;
    while (loaded < tokens) loaded += box;
#pragma unroll 1
    for (unsigned k = job.first_input, end = job.end_input; k < end; k += kStageK, ring.advance()) {
      const uint32_t stage = block.stage(ring);
      ring.wait_empty();
      if (ptx::elect_one()) {
#pragma unroll 1
        for (int token = block.peer() * box; token < loaded; token += g.peers * box) {
#pragma unroll
          for (int i = 0; i < kLines; ++i) {
            ptx::copy_box(stage + (i * g.tokens + token) * kLineBytes, &params.x,
                          (k / kStageK * kLines + i) * kLineBytes, row + token, ring.full(),
                          g.peers);
          }
        }
        ptx::arrive_expecting(ring.full(), kLines * loaded * kLineBytes);
      }
      if constexpr (kScaledTokens > 0) {
#pragma unroll 1
        for (int i = 0; i < Groups::count(w); ++i) {
          const float* source = scales.of_group(min((k >> w.group_shift) + i, w.groups - 1));
          const uint32_t target = stage + params.layout.x_scales + 4 * (i * g.tokens + lane);
#pragma unroll
          for (int token = 0; token < kScaledTokens; token += 32) {
            if (token < tokens - lane)
              ptx::copy_word_async(target + 4 * token, source + token, true);
          }
        }
        ptx::arrive_after_copies(ring.full());
      }
    }
  });
  ptx::wait_all_copies();
}

}  // namespace jaxq::cuda::wgmma
