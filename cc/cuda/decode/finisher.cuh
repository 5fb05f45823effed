// Adds up the decode kernel's slices of K, and writes the result.
//
// Memory idles while a kernel ends, and a lone warp takes several cycles for each instruction. So
// the epilogue is prepared beforehand, and the first results go to the loaders, which are done
// early and have only a few additions left when the sums arrive.
#pragma once

#include "cuda/decode/reducer.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/inputs.cuh"
#include "cuda/norm.cuh"

namespace jaxq::cuda::decode {

static_assert(sizeof(Epilogue::Ready) == Layout::kEpilogueBytes, "the layout must know its size");

// For one thread of the block, before the cluster's first barrier. The epilogue is ready when the
// loaders have prepared it, and the consumers have summed any norm's squares.
template <class Total>
__device__ __forceinline__ void init_finishing_barriers(const Block& block) {
  const Geometry& g = block.geometry;
  const int warps = g.loaders + (block.norms_inputs() ? g.consumers() : 0);
  ptx::init_barrier(block.epilogue_barrier(), 32 * warps);
  ptx::init_barrier(block.sum_barrier(), 1);
  ptx::arrive_expecting(block.sum_barrier(), Partials<Total>{block}.bytes());
}

// For each of `warps` warps. `factor` is a power of two that the sums will lack.
template <class Encoder>
__device__ __forceinline__ void prepare_epilogue(const Block& block, int warp, int warps,
                                                 float factor) {
  const int lane = threadIdx.x % 32, channels = block.finished_rows() * kTileN;
  const bool has_token = warp == warps - 1 && lane < block.tokens;
  float token_scale = 1;
  if (has_token && block.staged.token_scales) {
    token_scale = block.token_scales()[lane];
  } else if (has_token && Encoder::kScaled) {
    token_scale =
        Scaling<Encoder>{block.matmul}.token_scale(block.token_row(lane), block.peaks()[lane]);
  }
#pragma unroll 1
  for (int i = 32 * warp + lane; i < channels; i += 32 * warps) {
    const int channel = block.finished_channel(i / kTileN) + i % kTileN;
    const Epilogue sides[] = {{block, channel}, {block.side(block.log_sides), channel}};
    block.epilogues(0)[i] = sides[0].ready(block.matmul, factor);
    if (block.log_sides) block.epilogues(1)[i] = sides[1].ready(block.side(1).matmul, factor);
  }
  if (has_token) block.finished_token_scales()[lane] = token_scale;
  if constexpr (kHasClusters) ptx::arrive(block.epilogue_barrier());
}

// Adds up kCount channels over the slices, in order. `first` is their address in the first line.
template <class Total, int kCount>
__device__ __forceinline__ void add_slices(Total (&totals)[kCount], const Block& block,
                                           uint32_t first) {
  constexpr int kAtOnce = 4, kLineBytes = Partials<Total>::kLineBytes;
  struct alignas(kCount * sizeof(Total)) Terms {
    Total sums[kCount];
  };
#pragma unroll 1
  for (int left = 1 << block.geometry.log_slices; left > 0; left -= kAtOnce) {
#pragma unroll
    for (int slice = 0; slice < kAtOnce; ++slice, first += kLineBytes) {
      const Terms terms = slice < left ? *block.at<Terms>(first) : Terms{};
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += terms.sums[i];
    }
  }
}

// Finishes kCount of a token's channels, from `first` on in a row that this block finishes.
template <class Total, int kCount>
__device__ __forceinline__ void finish_channels(const Block& block, int row, int token, int first) {
  const Partials<Total> partials{block};
  const Outputs<kCount> outputs(block, block.fused, token, block.finished_channel(row) + first);
  const uint32_t sums = partials.line(row, token, 0, 0) + first * sizeof(Total);

  if constexpr (kHasClusters) ptx::wait_barrier(block.epilogue_barrier(), 0);
  const float token_scale = block.norms_inputs()
                                ? NormedInputs(*block.fused).token_scale(block.squares(token))
                                : block.finished_token_scales()[token];
  Epilogue::Ready epilogues[2][kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    epilogues[0][i] = block.epilogues(0)[row * kTileN + first + i];
    if (block.log_sides) epilogues[1][i] = block.epilogues(1)[row * kTileN + first + i];
  }

  if constexpr (kHasClusters) ptx::wait_barrier(block.sum_barrier(), 0);
  float results[2][kCount];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side && !block.log_sides) break;
    Total totals[kCount] = {};
    add_slices(totals, block, sums + side * partials.side_bytes());
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[side][i] = epilogues[side][i](totals[i], token_scale);
  }
  outputs.write(results[0], results[1]);
}

// For all of a block's threads.
template <class Total, int kTokenTiles>
__device__ __forceinline__ void finish(const Block& block) {
  // A thread takes as few channels as leave it about one job.
  constexpr int kCount = kTokenTiles == 1 ? 1 : 4;
  constexpr unsigned kLineJobs = kTileN / kCount;
  // Jobs are numbered [row][token][channels], with tokens up to a power of two.
  const int log_tokens = kTokenTiles == 2 ? 4 : 32 - __clz(block.tokens - 1);
  const unsigned jobs = kLineJobs * block.finished_rows() << log_tokens;
#pragma unroll 1
  for (unsigned job = threadIdx.x; job < jobs; job += blockDim.x) {
    const int line = job / kLineJobs, token = line & ((1 << log_tokens) - 1);
    if (token >= block.tokens) continue;
    finish_channels<Total, kCount>(block, line >> log_tokens, token, job % kLineJobs * kCount);
  }
}

}  // namespace jaxq::cuda::decode
