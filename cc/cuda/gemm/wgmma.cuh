// The GEMM for Hopper.
//
// Up to four warpgroups each decode 64 channels in registers, as the A operand of wgmma, while the
// copy engine brings codes and activations into a ring. Blocks are persistent, and the ring runs on
// from one job to the next. A wide tile, of 16 rows, has the most warps to hide latency, and reads
// x least often. A tall one, of 8, has the registers for more tokens and so decodes least often.
#pragma once

#include "cuda/gemm/wgmma_consumer.cuh"

namespace jaxq::cuda::wgmma {

// The barriers of every stride-th slot from the first on.
__device__ __forceinline__ void init_ring(Ring at, int first, int stride, int fills, int releases) {
#pragma unroll 1
  for (at.slot = first; at.slot < at.depth; at.slot += stride) {
    ptx::init_barrier(at.full(), fills), ptx::init_barrier(at.empty(), releases);
  }
}

// A block must outlive its peer's releases of its stages.
__device__ __forceinline__ void wait_for_peer(Ring ring) {
  for (int i = 0; i < ring.depth; ++i, ring.advance()) ring.wait_empty();
}

template <class Decoder, class Encoder, int kShape, Span kSpan>
__global__ void __launch_bounds__(128 + 32 * kShapes[kShape].rows, 1)
    kernel(JAXQ_GRID_CONSTANT const Params params) {
  if constexpr (kHasWgmma) {
    using AnyConsumer = Consumer<Decoder, Encoder, kShape, kSpan>;
    using Groups = typename AnyConsumer::Groups;
    constexpr int kStageK = AnyConsumer::kStageK;
    constexpr bool kScalesSpans = AnyConsumer::kScalesSpans;
    extern __shared__ __align__(1024) char shared[];
    const Block block{params, ptx::uniform(ptx::shared_address(shared))};
    const gemm::Geometry& g = params.geometry;
    const int warp = ptx::warp_index();

    // Each initialization stalls, so the warps share them out.
    if (warp == 3) {
      queue_first_job<Decoder>(block);
    } else if (ptx::elect_one()) {
      if (warp == 1) ptx::prefetch_tensor_map(&params.x);
      // One arrival is for the codes and one for x. Scales take a warp's.
      const int fills = 2 + 32 * (has_groups(params.parts[0].weights) + kScalesSpans);
      if (warp >= kFirstConsumer)
        init_ring(block.ring(), warp - kFirstConsumer, g.rows, fills, g.rows * (32 + g.peers - 1));
      if (warp < 3) init_ring(block.queue(), warp, 3, 1, 32 * (kLoaders + g.rows));
      ptx::publish_barriers();
    }
    __syncthreads();
    if (g.peers > 1) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
    // The weights do not depend on the kernel before.
    if (warp == 1 || warp >= kFirstConsumer) ptx::wait_for_previous_kernel();

    // The consumers of the larger shapes take registers from the loaders.
    constexpr bool kTall = AnyConsumer::kRows <= 8, kTrades = kTall || AnyConsumer::kTokens >= 128;
    if (warp < kFirstConsumer) {
      if constexpr (kTrades) ptx::give_up_registers<kTall ? 40 : 32>();
      if (warp == 3) queue_later_jobs(block);
      if (warp == 0) load_codes<Decoder, kStageK>(block);
      if (warp == 1)
        load_inputs<Groups, kStageK, AnyConsumer::kLines, kScalesSpans ? AnyConsumer::kTokens : 0>(
            block);
      if (warp == 2) load_groups<Decoder, Groups, kStageK>(block);
    } else {
      ptx::let_next_kernel_start();
      if constexpr (kTrades) ptx::claim_registers<kTall ? 232 : 112>();
      Progress progress{block.ring()};
      block.for_each_job([&](const Job& job) { AnyConsumer(block, progress).run(job); });
      if (AnyConsumer::kTakesPeers && g.peers > 1) wait_for_peer(progress.ring);
    }
  }
}

}  // namespace jaxq::cuda::wgmma
