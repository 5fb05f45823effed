// The matmul for up to 16 tokens, which is bound by reading the weights.
//
// Weights are the A operand of mma.sync and tokens its B operand. Loader warps stream both through
// a ring in shared memory, so a full memory queue never stalls a warp that has arithmetic to do.
// Each consumer warp sums one slice of K for 16 channels, and the slices are added in a fixed
// order by one block of the cluster. There is no workspace and no second launch.
//
// With FusedParams, the clusters are shared out among the parts of a fused call.
#pragma once

#include "cuda/decode/consumer.cuh"
#include "cuda/decode/loaders.cuh"
#include "cuda/norm.cuh"

namespace jaxq::cuda::decode {

// All but the first stage's full barrier, with a lane for each stage.
template <class Total>
__device__ __forceinline__ void init_other_barriers(const Block& block) {
  Ring ring = block.ring();
  ring.slot = threadIdx.x % 32;
  if (ring.slot < ring.depth) {
    if (ring.slot > 0) ptx::init_barrier(ring.full(), kFillsPerStage);
    ptx::init_barrier(ring.empty(), 32 * block.geometry.consumers());
  }
  if (kHasClusters && ring.slot == kMaxDepth) expect_partials<Total>(block);
  ptx::publish_barriers();
}

// Every warp passes here once, and may then use the barriers.
__device__ __forceinline__ void meet() {
  __syncwarp();
  ptx::sync_block();
  if constexpr (kHasClusters) ptx::cluster_arrive_relaxed();
}

__device__ __forceinline__ Batch batch_of(const Params& params) {
  if (params.problem.matmul.group_sizes) ptx::wait_for_previous_kernel();
  return find_batch<kMaxTokens>(params.problem.matmul, blockIdx.y, blockIdx.z);
}

__device__ __forceinline__ Batch batch_of(const FusedParams& params) {
  const FusedMatmul& fused = params.problem.fused;
  if (fused.choices) {
    const int row = blockIdx.y * gridDim.z + blockIdx.z, expert = fused.choices[row];
    const bool exists = expert >= 0 && expert < fused.parts[0].weights.stack;
    return {exists ? expert : Batch::kNoMatrix, 0, row, 1};
  }
  const int tokens = fused.parts[0].m;
  __builtin_assume(tokens > 0);
  return {0, 0, 0, tokens};
}

// What the kernel encodes, if x is not staged.
__device__ __forceinline__ Inputs inputs_of(const Params& params) {
  return Inputs(params.problem.matmul);
}

__device__ __forceinline__ NormedInputs inputs_of(const FusedParams& params) {
  return NormedInputs(params.problem.fused);
}

template <class Decoder, class Encoder, int kTokenTiles, bool kExact, class AnyParams>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    kernel(JAXQ_GRID_CONSTANT const AnyParams params) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(128) char shared[];
    const Geometry& g = params.geometry;
    const int warp = ptx::warp_index();
    const Batch batch = batch_of(params);
    if (!batch.has_product()) {
      ptx::wait_for_previous_kernel();
      const Block block(params, batch, shared);
      return write_zeros(block, block.first_row * kTileN, block.rows * kTileN,
                         block.rank * blockDim.x + threadIdx.x, blockDim.x << g.log_cluster);
    }

    // Memory idles until the first request, so the other warps keep out of warp 0's way till then.
    if (warp == 0) {
      const Block block(params, batch, shared);
      if (ptx::elect_one()) {
        ptx::init_barrier(block.ring().full(), kFillsPerStage);
        ptx::publish_barriers();
      }
      __syncwarp();
      CodeLoader<Decoder> codes(block);
      codes.load(0);
      meet();
      for_each_step(block, 1, 1, [&](int step) { codes.load(step); });
      return ptx::wait_all_copies();
    }
    auto finds_peaks = [](const Block& block) {
      return !block.staged.x && Scaling<Encoder>{block.matmul}.needs_token_peak();
    };
    if (warp == g.loaders + 1) {
      const Block block(params, batch, shared);
      if (finds_peaks(block) && threadIdx.x % 32 < kMaxTokens) block.peaks()[threadIdx.x % 32] = 0;
      init_other_barriers<Total<kExact>>(block);
    }
    meet();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    const Block block(params, batch, shared);
    if (finds_peaks(block)) find_peaks(block, warp);
    // Consumers have nothing else to do yet, and far outnumber the loaders. Only kernels for few
    // tokens encode often enough to be worth the code.
    constexpr bool kEncodesFirstLap = kTokenTiles == 1;
    using AnyConsumer = Consumer<Decoder, Encoder, kTokenTiles, kExact>;
    const auto x = inputs_of(params);
    if (warp <= g.loaders) {
      load_inputs_and_scales<Decoder, Encoder, kExact>(block, x, warp - 1,
                                                       kEncodesFirstLap ? g.depth : 0);
      prepare_epilogue<Encoder>(block, warp - 1, AnyConsumer::factor(block));
      ptx::wait_all_copies();
    } else {
      if (kEncodesFirstLap && !block.staged.x) {
        encode_inputs<Encoder>(block, x, 0, g.depth, 0, warp - 1 - g.loaders, g.consumers());
        if (block.norms_inputs()) sum_squares(block, warp - 1 - g.loaders);
        ptx::sync_warps(kConsumersBarrier, g.consumers());
      }
      AnyConsumer(block, warp - 1 - g.loaders).run();
    }
  }
}

}  // namespace jaxq::cuda::decode
