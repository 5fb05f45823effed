// The matmul for up to 16 tokens, which is bound by reading the weights.
//
// Weights are the A operand of mma.sync and tokens its B operand. Loader warps stream both through
// a ring in shared memory, so a full memory queue never stalls a warp that has arithmetic to do.
// Each consumer warp sums one slice of K for 16 channels, and the slices are added in a fixed
// order by one block of the cluster. There is no workspace and no second launch.
#pragma once

#include "cuda/decode/loaders.cuh"
#include "cuda/decode/reducer.cuh"
#include "cuda/fragments.cuh"

namespace jaxq::cuda::decode {

// Integers that need no scales along K are summed exactly.
template <Span kSpan>
using Total = std::conditional_t<kSpan == Span::kAll, int64_t, float>;

// kTokenTiles: tiles of 8 tokens.
template <class Decoder, class Operand, int kTokenTiles, Span kSpan>
class Consumer {
  using StepCodes = Codes<Decoder, Operand, kStepK>;
  using SpanSums = Sums<Operand, 1, kTokenTiles>;
  using Totals = Total<kSpan>[kTokenTiles][4];
  static_assert(StepCodes::kOffset == 0 || !Decoder::kHasZeros, "the sum of x takes no offset");
  static constexpr int kSpans = kStepK / kSpanK<kSpan>, kMmas = kSpanK<kSpan> / Operand::kMmaK;

 public:
  __device__ Consumer(const Block& block, int index)
      : block_(block),
        slice_(index & ((1 << block.geometry.log_local_slices()) - 1)),
        row_(index >> block.geometry.log_local_slices()) {
    const int rows = block.geometry.rows, lane = threadIdx.x % 32;
    codes_ = (slice_ * (kStepK / Decoder::kTileK) * rows + row_) * StepCodes::kTileBytes;
    per_group_ = (slice_ * kSpans * rows + row_) * Layout::kScaleBytes + lane / 4 * 4;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      // The last token stands in for missing ones.
      const int token = min(8 * tile + lane % 8, block.tokens - 1);
      x_[tile] = block.layout.x + token * block.layout.x_pitch + slice_ * Operand::bytes(kStepK);
      ptx::keep(x_[tile]);
    }
    ptx::keep(codes_), ptx::keep(per_group_);
    // N is positive, but the compiler cannot know. It would rebuild a constant for each mma.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      less_offset_[i] = uint8_t(-StepCodes::kOffset) * (block.weights.n > -i ? 0x01010101u : lane);
    }
  }

  __device__ void run() const {
    const Reducer<Operand, Total<kSpan>, kTokenTiles> reducer(block_, row_, slice_);
    Totals totals = {};
    Ring ring = block_.ring();
    ring.consume(block_.steps, [&] { add_step(totals, block_.address(block_.stage(ring.slot))); });
    reducer.finish(totals, StepCodes::factor());
  }

 private:
  __device__ void add_step(Totals& totals, uint32_t stage) const {
    const StepCodes codes(stage + codes_, block_.geometry.rows * StepCodes::kTileBytes);
    auto times_codes = [&](int span) {
      return multiply(stage, span, [&](uint32_t (&a)[4], int, int i) {
        codes.template fragment<true>(a, span * kMmas + i);
      });
    };

    if constexpr (kSpan == Span::kAll) {
      const SpanSums sums = times_codes(0);
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i) totals[i / 4][i % 4] += sums.span_sum(i / 4, i % 4);
    } else {
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const SpanScales factors = scales(stage, span);
        add_scaled(totals, factors, times_codes(span));
      }
      if (!has_zeros<Decoder>(block_.weights)) return;
#pragma unroll 1
      for (int span = 0; span < kSpans; ++span) {
        add_scaled(totals,
                   scales(stage, span).for_zeros(per_group(stage + block_.layout.zeros, span)),
                   multiply(stage, span, [](uint32_t (&a)[4], int, int) { StepCodes::ones(a); }));
      }
    }
  }

  template <class Fragment>
  __device__ SpanSums multiply(uint32_t stage, int span, Fragment fragment) const {
    auto token = [&](int tile) { return stage + x_[tile] + span * 32 * kMmas; };
    SpanSums sums;
    sums.template add<kMmas>(fragment, token, Operand::bytes(block_.stage_inputs()),
                             StepCodes::kOffset ? less_offset_ : nullptr);
    return sums;
  }

  __device__ static void add_scaled(Totals& totals, const SpanScales& factors,
                                    const SpanSums& sums) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      factors.add_tile(totals[tile], factors.of_tokens(tile),
                       [&](int i) { return sums.span_sum(tile, i); });
    }
  }

  __device__ SpanScales scales(uint32_t stage, int span) const {
    const uint32_t tokens =
        stage + block_.layout.x_scales + (slice_ * kSpans + span) * 4 * kMaxTokens;
    __builtin_assume(tokens != 0);
    return {unpack_halves(ptx::load_word(per_group(stage + block_.layout.scales, span))),
            Operand::kQuantized ? tokens : 0};
  }

  // The address of this lane's two scales or zeros.
  __device__ uint32_t per_group(uint32_t values, int span) const {
    return values + per_group_ + span * block_.geometry.rows * Layout::kScaleBytes;
  }

  const Block& block_;
  const int slice_;                              // Among this block's.
  const int row_;                                // Among this cluster's.
  uint32_t codes_, per_group_, x_[kTokenTiles];  // This lane's offsets in a stage.
  uint32_t less_offset_[4];                      // A fragment that holds minus StepCodes::kOffset.
};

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

template <class Decoder, class Operand, int kTokenTiles, Span kSpan>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    kernel(JAXQ_GRID_CONSTANT const Params params) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(128) char shared[];
    const Geometry& g = params.geometry;
    const int warp = ptx::warp_index();
    const Batch batch = find_batch<kMaxTokens>(params.problem.matmul, blockIdx.y, blockIdx.z);
    if (!batch.has_product()) {
      const Block block(params, batch, shared);
      return write_zeros(block.matmul, batch, block.first_row * kTileN, block.rows * kTileN,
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
        !params.problem.staged.x && Scaling<Operand>{params.problem.matmul}.needs_token_peak();
    if (warp == g.loaders + 1) {
      const Block block(params, batch, shared);
      if (finds_peaks) block.peaks()[threadIdx.x % 32] = 0;
      init_other_barriers<Total<kSpan>>(block);
    }
    meet();
    ptx::wait_for_previous_kernel();

    const Block block(params, batch, shared);
    if (finds_peaks) find_peaks(block, warp);
    // Consumers have nothing else to do yet, and far outnumber the loaders. Only kernels for few
    // tokens encode often enough to be worth the code.
    constexpr bool kEncodesFirstLap = kTokenTiles == 1;
    if (warp <= g.loaders) {
      load_inputs_and_scales<Operand, kSpan>(block, warp - 1, kEncodesFirstLap ? g.depth : 0);
    } else {
      if (kEncodesFirstLap && !block.staged.x) {
        encode_inputs<Operand, kSpanK<kSpan>>(block, 0, g.depth, 0, warp - 1 - g.loaders,
                                              g.consumers());
        ptx::sync_warps(1, g.consumers());
      }
      Consumer<Decoder, Operand, kTokenTiles, kSpan>(block, warp - 1 - g.loaders).run();
    }
  }
}

}  // namespace jaxq::cuda::decode
