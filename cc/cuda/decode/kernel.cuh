// The matmul for up to 16 tokens, which is bound by reading the weights.
//
// Weights are the A operand of mma.sync and tokens its B operand. Each consumer warp sums one slice
// of K for 16 channels, and the slices are added in a fixed order by one block of the cluster.
// There is no workspace and no second launch.
//
// From sm_90 on, loader warps stream both operands through a ring in shared memory, so a full
// memory queue never stalls a warp that has arithmetic to do. Older cards have no copy engine, and
// a few warps cannot issue enough copies. There each consumer loads for itself.
//
// With FusedParams, the clusters are shared out among the parts of a fused call.
#pragma once

#include "cuda/decode/consumer.cuh"
#include "cuda/decode/finisher.cuh"
#include "cuda/decode/loaders.cuh"
#include "cuda/decode/stream.cuh"

namespace jaxq::cuda::decode {

// All but the first stage's full barrier, for one thread.
template <class Total>
__device__ __forceinline__ void init_other_barriers(const Block& block) {
  const int releases = 32 * block.geometry.consumers();
  Ring ring = block.ring();
  ptx::init_barrier(ring.empty(), releases);
#pragma unroll 1
  for (ring.slot = 1; ring.slot < ring.depth; ++ring.slot) {
    ptx::init_barrier(ring.full(), kFillsPerStage);
    ptx::init_barrier(ring.empty(), releases);
  }
  init_finishing_barriers<Total>(block);
  ptx::publish_barriers();
}

// Every warp passes here once, and may then use the barriers.
__device__ __forceinline__ void meet() {
  __syncwarp();
  ptx::sync_block();
  ptx::cluster_arrive_relaxed();
}

template <int kTokenTiles>
__device__ __forceinline__ Batch batch_of(const Params& params) {
  if (params.problem.matmul.group_sizes) ptx::wait_for_previous_kernel();
  return find_batch<kMaxTokens>(params.problem.matmul, blockIdx.y, blockIdx.z);
}

// A row that chooses its expert is a batch of one token.
template <int kTokenTiles>
__device__ __forceinline__ Batch batch_of(const FusedParams& params) {
  const FusedMatmul& fused = params.problem.fused;
  if (kTokenTiles == 1 && fused.choices) {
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
__device__ __forceinline__ void run_with_loaders(const AnyParams& params, const Batch& batch,
                                                 char* shared, int warp) {
  const Geometry& g = params.geometry;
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
    for_each_step(block, 1, 1, [&](int step) { codes.load(step); }, [] {});
    return ptx::wait_for_previous_kernel();
  }
  if (warp == g.loaders + 1) {
    const Block block(params, batch, shared);
    if (finds_peaks<Encoder>(block) && threadIdx.x % 32 < kMaxTokens)
      block.peaks()[threadIdx.x % 32] = 0;
    if (ptx::elect_one()) init_other_barriers<Total<kExact>>(block);
  }
  meet();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const Block block(params, batch, shared);
  if (finds_peaks<Encoder>(block)) find_peaks(block, warp - 1, blockDim.x / 32 - 1);
  // Only kernels for few tokens encode often enough to be worth the consumers' code for it.
  constexpr bool kMayEncode = kTokenTiles == 1;
  const bool consumers_encode = kMayEncode && g.run_steps;
  using AnyConsumer = Consumer<Decoder, Encoder, kTokenTiles, kExact, kIsFused<AnyParams>>;
  const auto x = inputs_of(params);
  if (warp <= g.loaders) {
    auto prepare = [&] {
      prepare_epilogue<Encoder>(block, warp - 1, g.loaders, AnyConsumer::factor(block));
    };
    // Doing so while the ring first fills delays the next lap. It pays only where there may be a
    // residual to wait for at the end, and few tokens to copy.
    constexpr bool kPreparesEarly = kIsFused<AnyParams> && kTokenTiles == 1;
    load_inputs_and_scales<Decoder, Encoder, kExact>(block, x, warp - 1, [&] {
      if (kPreparesEarly) prepare();
    });
    if (!kPreparesEarly) prepare();
    return ptx::wait_all_copies();
  }
  const int consumer = warp - 1 - g.loaders;
  // They have nothing else to do yet, and later reads of x would queue behind the codes.
  if (consumers_encode)
    encode_inputs<Encoder>(block, x, 0, block.steps, 0, consumer, g.consumers());
  if (kMayEncode && block.norms_inputs()) {
    sum_squares(block, consumer);
    ptx::arrive(block.epilogue_barrier());
  }
  if (consumers_encode) ptx::sync_warps(kConsumersBarrier, g.consumers());
  AnyConsumer(block, consumer).run(RingFeed<kMayEncode>{block, consumers_encode});
}

template <class Decoder, class Encoder, int kTokenTiles, bool kExact, class AnyParams>
__device__ __forceinline__ void run_without_loaders(const AnyParams& params, const Batch& batch,
                                                    char* shared, int warp) {
  using AnyConsumer = Consumer<Decoder, Encoder, kTokenTiles, kExact, kIsFused<AnyParams>>;
  const Block block(params, batch, shared);
  const int warps = params.geometry.consumers();
  const auto x = inputs_of(params);
  Stream<Decoder, Encoder, kTokenTiles, kExact, decltype(x)> stream(block, x, warp);
  if (finds_peaks<Encoder>(block)) {
    if (threadIdx.x < kMaxTokens) block.peaks()[threadIdx.x] = 0;
    __syncthreads();
    find_peaks(block, warp, warps);
  }
  if (block.norms_inputs()) sum_squares(block, warp);
  // The first warps encode, so the last take this on.
  prepare_epilogue<Encoder>(block, warps - 1 - warp, warps, AnyConsumer::factor(block));
  AnyConsumer(block, warp).run(stream);
}

// Scaled float16 is for tables of levels, and for Turing, which has no bfloat16.
template <class Decoder, class Encoder>
constexpr bool kIsNeeded =
    kArchitecture >= kFirstToMultiply<typename Encoder::Element> &&
    (!Encoder::kScaled || Encoder::kQuantized || Decoder::kHasTable || kArchitecture < 80);

template <class Encoder, int kTokenTiles>
constexpr int kMaxThreads =
    32 * max_warps(kArchitecture, kHasWgmma, Encoder::kPlanes, 8 * kTokenTiles);

template <class Decoder, class Encoder, int kTokenTiles, bool kExact, class AnyParams>
__global__ void __launch_bounds__((kMaxThreads<Encoder, kTokenTiles>), 1)
    kernel(JAXQ_GRID_CONSTANT const AnyParams params) {
  if constexpr (kIsNeeded<Decoder, Encoder>) {
    extern __shared__ __align__(128) char shared[];
    const int warp = ptx::warp_index();
    const Batch batch = batch_of<kTokenTiles>(params);
    if (!batch.has_product()) {
      ptx::wait_for_previous_kernel();
      const Block block(params, batch, shared);
      return write_zeros(block, block.first_row * kTileN, block.rows * kTileN,
                         block.rank * blockDim.x + threadIdx.x,
                         blockDim.x << params.geometry.log_cluster);
    }
    if constexpr (kHasClusters) {
      run_with_loaders<Decoder, Encoder, kTokenTiles, kExact>(params, batch, shared, warp);
    } else {
      run_without_loaders<Decoder, Encoder, kTokenTiles, kExact>(params, batch, shared, warp);
    }
    finish<Total<kExact>, kTokenTiles>(Block(params, batch, shared));
  }
}

}  // namespace jaxq::cuda::decode
