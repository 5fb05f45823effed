// The matmul for up to 16 tokens, which is bound by reading the weights.
//
// Weights are the A operand of mma.sync and tokens its B operand. Loader warps stream both through
// a ring in shared memory, so a full memory queue never stalls a warp that has arithmetic to do.
// Each consumer warp sums one slice of K for 16 channels, and the slices are added in a fixed
// order by one block of the cluster. There is no workspace and no second launch.
#pragma once

#include "cuda/decode/consumer.cuh"
#include "cuda/decode/loaders.cuh"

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

template <class Decoder, class Encoder, int kTokenTiles, bool kExact>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    kernel(JAXQ_GRID_CONSTANT const Params params) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(128) char shared[];
    const Geometry& g = params.geometry;
    const int warp = ptx::warp_index();
    const Batch batch = find_batch<kMaxTokens>(params.problem.matmul, blockIdx.y, blockIdx.z);
    if (!batch.has_product()) {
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
      return;
    }
    const bool finds_peaks =
        !params.problem.staged.x && Scaling<Encoder>{params.problem.matmul}.needs_token_peak();
    if (warp == g.loaders + 1) {
      const Block block(params, batch, shared);
      if (finds_peaks) block.peaks()[threadIdx.x % 32] = 0;
      init_other_barriers<Total<kExact>>(block);
    }
    meet();
    ptx::wait_for_previous_kernel();

    const Block block(params, batch, shared);
    if (finds_peaks) find_peaks(block, warp);
    // Consumers have nothing else to do yet, and far outnumber the loaders. Only kernels for few
    // tokens encode often enough to be worth the code.
    constexpr bool kEncodesFirstLap = kTokenTiles == 1;
    if (warp <= g.loaders) {
      load_inputs_and_scales<Decoder, Encoder, kExact>(block, warp - 1,
                                                       kEncodesFirstLap ? g.depth : 0);
    } else {
      if (kEncodesFirstLap && !block.staged.x) {
        encode_inputs<Encoder>(block, 0, g.depth, 0, warp - 1 - g.loaders, g.consumers());
        ptx::sync_warps(1, g.consumers());
      }
      Consumer<Decoder, Encoder, kTokenTiles, kExact>(block, warp - 1 - g.loaders).run();
    }
  }
}

}  // namespace jaxq::cuda::decode
