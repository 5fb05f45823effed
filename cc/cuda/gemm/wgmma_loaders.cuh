// The wgmma kernel's schedule, and the three warps that fill its ring.
#pragma once

#include <cuda.h>

#include "cuda/gemm/wgmma_geometry.h"
#include "cuda/operands.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ring.cuh"

namespace jaxq::cuda::wgmma {

struct Params {
  CUtensorMap x;  // Bytes [stack * m][row]. A box is kLineBytes of one peer's share of a tile.
  Staged staged;
  Geometry geometry;
  Layout layout;
  // A column is the channels of a cluster. Each part has its own, and absent parts have none.
  unsigned first_columns[kMaxParts], columns;
  Matmul parts[kMaxParts];  // A plain matmul is the first. What they share is read there.
};

struct Tile {
  Operands operands;
  int first_row;

  // A peer's tile may lie wholly past N. The last row then stands in.
  __device__ int first_row_to_load() const { return min(first_row, operands.rows() - 1); }
  __device__ int rows_to_load() const { return min(kRows, operands.rows() - first_row_to_load()); }
};

// The tiles and the stages of K that one block works on.
template <int kStageK>
struct Block {
  // Tiles are taken in bands of this many tokens, whose x stays in L2 while the weights pass.
  static constexpr int kBandTokens = 2048;

  const Params& params;
  uint32_t shared;
  int rank;
  int first_stage, end_stage;

  __device__ Block(const Params& kernel_params, uint32_t shared_memory)
      : params(kernel_params), shared(shared_memory), rank(blockIdx.x % params.geometry.cluster()) {
    // Short stages come in pairs. One past K is all zeros.
    const int stages = ceil_div(params.parts[0].weights.k, kPadK) * (kPadK / kStageK);
    const int split = params.geometry.split, part = rank % split;
    first_stage = stages * part / split;
    end_stage = stages * (part + 1) / split;
  }

  __device__ uint32_t sum_barrier() const { return shared + params.layout.barriers; }
  __device__ Ring ring() const { return {sum_barrier() + 16, params.geometry.depth}; }
  __device__ uint32_t stage(const Ring& at) const {
    return shared + at.slot * params.layout.stage_bytes;
  }

  // For a whole warp. A peer's tile may lie wholly past N. It still loads its share of x.
  template <int kTokens, class Body>
  __device__ void for_each_tile(Body body) const {
    const Geometry& g = params.geometry;
    const Matmul& matmul = params.parts[0];
    const bool ragged = kTokens <= kMaxSearchTokens && matmul.group_sizes;
    const unsigned band = ragged ? 1 : kBandTokens / kTokens;
    const unsigned down = count_batches(matmul, kTokens);
    const unsigned across = params.columns;
    const unsigned count = down * across * unsigned(matmul.x_stack());
#pragma unroll 1
    for (unsigned i = blockIdx.x / g.cluster(); i < count; i += gridDim.x / g.cluster()) {
      const unsigned matrix = i / (down * across), index = i % (down * across);
      const unsigned top = index / (band * across) * band, height = min(band, down - top);
      const unsigned in_band = index - top * across;
      __syncwarp();
      const Batch batch = ragged ? find_ragged_batch<kTokens>(matmul, top)
                                 : dense_batch<kTokens>(matmul, matrix, top + in_band % height);
      const unsigned column = in_band / height;
      const int part = kTokens > kMaxSearchTokens ? 0
                                                  : (column >= params.first_columns[1]) +
                                                        (column >= params.first_columns[2]);
      body(Tile{{params.parts[part], params.staged, batch},
                int((column - params.first_columns[part]) * g.peers + rank % g.peers) * kRows});
    }
  }
};

// One for the codes, one for x, and a warp's if there are scales or zeros.
__device__ __forceinline__ int fills_per_stage(const Weights& w) {
  return w.group_scales || w.zeros ? 2 + 32 : 2;
}

// Where a stage reaches past K, the last tile stands in: it meets only zeros of x.
template <class Decoder, int kStageK, int kTokens>
__device__ __forceinline__ void load_codes(const Block<kStageK>& block) {
  constexpr int kTileBytes = 4 * Decoder::kTileWords, kTiles = ceil_div(kStageK, Decoder::kTileK);
  const Weights& w = block.params.parts[0].weights;
  const bool read_once = block.params.parts[0].m <= kTokens;
  const auto reuse = read_once ? ptx::Reuse::kOnce : ptx::Reuse::kNormal;

  Ring ring = block.ring();
  block.template for_each_tile<kTokens>([&](const Tile& tile) {
    if (!tile.operands.batch.has_product() || !ptx::elect_one()) return;
    const int bytes = tile.rows_to_load() * kTileBytes;
    const unsigned row_pitch = tile.operands.weights.n_tiles;
    const uint32_t* codes = tile.operands.codes<Decoder>(0, tile.first_row_to_load());
#pragma unroll 1
    for (int s = block.first_stage; s < block.end_stage; ++s, ring.advance()) {
      ring.wait_empty();
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const unsigned k_tile = min(unsigned(s) * kStageK / Decoder::kTileK + i, w.k_tiles - 1);
        ptx::copy_bulk(block.stage(ring) + block.params.layout.codes + i * kRows * kTileBytes,
                       codes + uint64_t{k_tile} * row_pitch * Decoder::kTileWords, bytes,
                       ring.full(), reuse);
      }
      ptx::arrive_expecting(ring.full(), kTiles * bytes);
    }
  });
}

// For a whole warp: a stage's groups are many short runs, too slow for the copy engine to be given.
template <class Decoder, int kStageK, int kTokens>
__device__ __forceinline__ void load_scales_and_zeros(const Block<kStageK>& block) {
  constexpr int kGroupBytes = kChannels * Decoder::kScaleBytes, kGroupLanes = kGroupBytes / 16;
  const Weights& w = block.params.parts[0].weights;
  const Layout& layout = block.params.layout;
  if (!w.group_scales && !w.zeros) return;
  const int groups = max(1, kStageK >> w.group_shift), byte = threadIdx.x % kGroupLanes * 16;

  Ring ring = block.ring();
  block.template for_each_tile<kTokens>([&](const Tile& tile) {
    const Operands& operands = tile.operands;
    if (!operands.batch.has_product()) return;
    const bool inside = byte < tile.rows_to_load() * kTileN * Decoder::kScaleBytes;
    const char* scales = operands.group_scales<Decoder>(0, tile.first_row_to_load()) + byte;
    const char* zeros = operands.zeros(0, tile.first_row_to_load()) + byte;
#pragma unroll 1
    for (int s = block.first_stage; s < block.end_stage; ++s, ring.advance()) {
      ring.wait_empty();
#pragma unroll 1
      for (int i = threadIdx.x % 32 / kGroupLanes; i < groups && inside; i += 32 / kGroupLanes) {
        const unsigned group = min((s * kStageK >> w.group_shift) + i, w.groups - 1);
        const uint64_t source = uint64_t{group} * operands.group_pitch<Decoder>();
        const uint32_t target = block.stage(ring) + i * kGroupBytes + byte;
        if (w.group_scales) ptx::copy_async(target + layout.scales, scales + source);
        if (Decoder::kHasZeros && w.zeros) ptx::copy_async(target + layout.zeros, zeros + source);
      }
      ptx::arrive_after_copies(ring.full());
    }
  });
  ptx::wait_all_copies();
}

// Each peer fetches its share of the tokens, and the copy engine delivers it to all of them.
template <int kStageK, int kLines, int kTokens>
__device__ __forceinline__ void load_inputs(const Block<kStageK>& block) {
  const Params& params = block.params;
  const Staged& staged = params.staged;
  const Weights& w = params.parts[0].weights;
  const int groups = staged.group_scales ? max(1, kStageK >> w.group_shift) : 0;
  const int peers = params.geometry.peers, skipped = block.rank % peers * (kTokens / peers);

  Ring ring = block.ring();
  block.template for_each_tile<kTokens>([&](const Tile& tile) {
    const Operands& operands = tile.operands;
    if (!operands.batch.has_product() || !ptx::elect_one()) return;
    const int row = operands.token_row(skipped);
    const int scale_bytes = 4 * min(int(staged.scale_pitch) - operands.batch.first_token, kTokens);
#pragma unroll 1
    for (int s = block.first_stage; s < block.end_stage; ++s, ring.advance()) {
      ring.wait_empty();
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        ptx::copy_box(block.stage(ring) + (line * kTokens + skipped) * kLineBytes, &params.x,
                      (s * kLines + line) * kLineBytes, row, ring.full(), peers);
      }
#pragma unroll 1
      for (int i = 0; i < groups; ++i) {
        ptx::copy_bulk(block.stage(ring) + params.layout.x_scales + 4 * i * kTokens,
                       operands.x_scales(s * kStageK + (i << w.group_shift)), scale_bytes,
                       ring.full(), ptx::Reuse::kNormal);
      }
      ptx::arrive_expecting(ring.full(), kLines * kTokens * kLineBytes + groups * scale_bytes);
    }
  });
}

}  // namespace jaxq::cuda::wgmma
