// The GEMM for Hopper.
//
// A block multiplies 128 channels by up to 256 tokens. Two warpgroups decode their weights in
// registers, as the A operand of wgmma, while the copy engine brings codes and activations into a
// ring. With many tiles, blocks are persistent, and pairs of them share each copy of x. With few,
// the blocks of a cluster split K, and add up their sums through shared memory.
#pragma once

#include <algorithm>

#include "cuda/dequantizer.cuh"
#include "cuda/gemm/output.cuh"
#include "cuda/gemm/wgmma_loaders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace jaxq::cuda::wgmma {

constexpr int kConsumerThreads = 32 * kRows, kThreads = 128 + kConsumerThreads;

template <class Decoder, class Encoder, int kTokens, Span kSpan>
class Consumer {
  using Element = typename Encoder::Element;
  static constexpr int kLines = stage_lines(kTokens, Encoder::kBits);
  static constexpr int kStageK = stage_inputs(kTokens, Encoder::kBits);
  // A stage that is half as long as a tile holds the whole tile.
  using StageCodes = Codes<Decoder, Encoder, std::max(kStageK, Decoder::kTileK)>;
  static constexpr int kTiles = kTokens / 8, kSteps = 4;  // A step is one wgmma, of a line's four.
  // Left alone, the warpgroups' wgmmas interleave and end together, and then both scale their sums
  // while the tensor cores idle.
  static constexpr bool kTakesTurns = kSpan == Span::kScaled || kSpan == Span::kSmall;
  static constexpr int kFirstTurn = 1;  // The barrier that warpgroup 0 waits on, before 1's.
  static constexpr int kLevelsBarrier = 3;
  // A stage's codes are read while the last line of the stage before still runs. If reading them
  // finishes the fragments, ptxas 13.0 puts those in the very registers that the line is using.
  // Scaling them, if only by 1, makes each line's registers anew once they are free.
  static constexpr bool kAlwaysScaled = StageCodes::kHoldsFragments;
  using Total = std::conditional_t<kSpan == Span::kAll, typename Encoder::Sum, float>;
  using Totals = Total[kTiles][4];
  using Fragments = uint32_t[kSteps][4];
  static_assert(Encoder::kPlanes == 1, "wgmma takes one plane of activations");
  static_assert(Encoder::kBits == 16 || kLines == 1,
                "8-bit fragments may be codes as they were read");
  static_assert(Encoder::kBits == 8 || kSpan == Span::kAll, "16-bit weights carry their scales");

 public:
  __device__ Consumer(const Block<kStageK>& block, int row)
      : block_(block),
        weights_(block.params.parts[0].weights),
        layout_(block.params.layout),
        row_(row),
        ring_(block.ring()),
        lane_(threadIdx.x % 32),
        per_group_(row * kTileN * Decoder::kScaleBytes + lane_scale_offset<Decoder>()),
        levels_(block.shared + layout_.levels) {
    ptx::keep(lane_), ptx::keep(per_group_);
    if (kTakesTurns && row >= 4) pass_turn();
  }

  __device__ void run(const Tile& tile) {
    const int channel = (tile.first_row + row_) * kTileN + threadIdx.x % 32 / 4 * 2;
    const Operands& operands = tile.operands;
    if (!operands.batch.has_product()) {
      return write_zeros(operands, tile.first_row * kTileN, kChannels, 32 * row_ + threadIdx.x % 32,
                         kConsumerThreads);
    }
    const gemm::Output output(operands, channel, missing_factor<Decoder, Encoder>(weights_));
    if constexpr (Decoder::kHasTable) build_levels(operands.levels());
    Totals totals = {};
    if constexpr (kSpan == Span::kAll) {
      visit_dequantizer<Decoder, Encoder, kAlwaysScaled>(weights_, [&](auto tag) {
        using Dequantizer = typename decltype(tag)::Type;
        if constexpr (Dequantizer::kOftenInLargeGroups && kLines == 2) {
          if ((kStageK - 1) >> weights_.group_shift == 0)
            return sum_directly<Dequantizer, true>(totals);
        }
        sum_directly<Dequantizer, false>(totals);
      });
    } else if constexpr (kSpan == Span::kPlain) {
      sum_by_stages(totals);
    } else {
      sum_by_spans(totals);
    }
    if constexpr (kTokens <= 128) {
      if (block_.params.geometry.split > 1) return add_up_and_write(totals, output);
    }
    output.template write<kTiles>([&](int j, int i) { return float(totals[j][i]); });
  }

  // Takes any last turn, and waits for the peers, which may still be releasing this block's stages.
  __device__ void finish() {
    if (kTakesTurns && row_ < 4) ptx::sync_warps(kFirstTurn, kRows);
    if (block_.params.geometry.peers == 1) return;
    for (int i = 0; i < ring_.depth; ++i, ring_.advance()) ring_.wait_empty();
  }

 private:
  __device__ void build_levels(const float* table) {
    if (table == built_levels_) return;
    built_levels_ = table;
    ptx::sync_warps(kLevelsBarrier, kRows);
    LevelsInShared::build<Element>(block_.shared + layout_.levels, table, row_, kRows);
    ptx::sync_warps(kLevelsBarrier, kRows);
  }

  // The tensor cores sum all of K. One line is decoded while they work on the one before.
  // kOneGroup: whether a stage is known to lie in one group.
  template <class Dequantizer, bool kOneGroup>
  __device__ void sum_directly(Totals& totals) {
    Fragments even, odd;
    uint32_t previous = 0;
    auto do_stage = [&](Fragments& first, Fragments& second, int parity = 0) {
      const int skipped = kStageK < Decoder::kTileK ? parity * kSteps : 0;
      const uint32_t stage = block_.stage(ring_);
      const StageCodes codes = wait_for_codes();
      const SpanDequantizers<Dequantizer, kOneGroup ? 1 : kLines * kSteps> dequantizers(
          [&](int step) {
            return Dequantizer(weights_, per_group(stage + layout_.scales, step),
                               per_group(stage + layout_.zeros, step));
          },
          lane_);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        Fragments& a = line ? second : first;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int in_stage = line * kSteps + step;
          dequantizers[kOneGroup ? 0 : in_stage].fragment(a[step], codes, skipped + in_stage);
        }
        multiply<kSteps>(totals, a, stage + line * kTokens * kLineBytes, true);
        ptx::wgmma_wait<1>();
        if (line == 0 && previous) release(previous);
      }
      previous = ring_.empty();
      ring_.advance();
    };

    ptx::pin(totals);
    int stages = block_.end_stage - block_.first_stage;
    if constexpr (kLines == 2) {
#pragma unroll 1
      for (; stages > 0; --stages) do_stage(even, odd);
    } else if constexpr (kStageK < kPadK) {
#pragma unroll 1
      for (; stages > 0; stages -= 2) do_stage(even, even), do_stage(odd, odd, 1);
    } else {
#pragma unroll 1
      for (; stages >= 2; stages -= 2) do_stage(even, even), do_stage(odd, odd);
      if (stages) do_stage(even, even);
    }
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    release(previous);
  }

  // Each stage's sums are added to float32 totals, by one warpgroup while the other has the tensor
  // cores. It goes by parts of 128 tokens, since registers must hold the sums beside the totals.
  __device__ void sum_by_stages(Totals& totals) {
    constexpr int kPart = kTiles < 16 ? kTiles : 16;
    Fragments a;
    decode(a);
#pragma unroll 1
    for (int s = block_.first_stage; s < block_.end_stage; ++s) {
#pragma unroll
      for (int first = 0; first < kTiles; first += kPart) {
        float sums[kPart][4];
        multiply<kSteps>(sums, a, block_.stage(ring_) + 8 * first * kLineBytes, false);
        const bool last = first + kPart == kTiles;
        const uint32_t empty = ring_.empty();
        if (last) ring_.advance();
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        // The next codes are on their way during the additions.
        if (last && s + 1 < block_.end_stage) decode(a);
        if (last) release(empty);
#pragma unroll
        for (int i = 0; i < 4 * kPart; ++i) totals[first + i / 4][i % 4] += sums[i / 4][i % 4];
      }
    }
  }

  // Likewise, but each span's sums are scaled.
  __device__ void sum_by_spans(Totals& totals) {
    constexpr int kSpanSteps = kSpan == Span::kSmall ? 1 : kSteps;
#pragma unroll 1
    for (int s = block_.first_stage; s < block_.end_stage; ++s, ring_.advance()) {
      const uint32_t stage = block_.stage(ring_);
      auto add_span = [&](const uint32_t (*a)[4], int step, bool for_zeros) {
        typename Encoder::Sum sums[kTiles][4];
        multiply<kSpanSteps>(sums, a, stage + 32 * step, false);

        const uint32_t x_scales = stage + layout_.x_scales + 4 * group_of(step) * kTokens;
        SpanScales scales{
            load_scales<Decoder, float, true>(weights_, per_group(stage + layout_.scales, step)),
            weights_.group_scales ? x_scales : 0};
        if (for_zeros) scales = scales.for_zeros(per_group(stage + layout_.zeros, step));
        float2 of_tokens[kTiles];
#pragma unroll
        for (int j = 0; j < kTiles; ++j) of_tokens[j] = scales.of_tokens(j);

        ptx::wgmma_wait<0>();
        ptx::pin(sums);
#pragma unroll
        for (int j = 0; j < kTiles; ++j) {
          scales.add_tile(totals[j], of_tokens[j], [&](int i) { return sums[j][i]; });
        }
      };

      Fragments a;
      decode(a);
#pragma unroll
      for (int step = 0; step < kSteps; step += kSpanSteps) add_span(a + step, step, false);
      if (has_zeros<Decoder>(weights_)) {
#pragma unroll
        for (auto& fragment : a) StageCodes::ones(fragment);
#pragma unroll 1
        for (int step = 0; step < kSteps; step += kSpanSteps) add_span(a, step, true);
      }
      release(ring_.empty());
    }
  }

  // Starts kCount wgmmas, on x from shared address `x` on.
  template <int kCount, class Sums>
  __device__ void multiply(Sums& sums, const uint32_t (*a)[4], uint32_t x, bool accumulate) const {
    const uint64_t b = ptx::swizzled_rows(x);
    if constexpr (kTakesTurns) ptx::sync_warps(kFirstTurn + row_ / 4, kRows);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::wgmma<Element>(sums, a[i], b + 2 * i, accumulate || i > 0);
    ptx::wgmma_commit();
    if constexpr (kTakesTurns) pass_turn();
  }

  __device__ void pass_turn() const { ptx::arrive_warps(kFirstTurn + 1 - row_ / 4, kRows); }

  __device__ StageCodes wait_for_codes() const {
    ring_.wait_full();
    return {block_.stage(ring_) + layout_.codes + row_ * StageCodes::kTileBytes,
            kRows * StageCodes::kTileBytes, levels_, int(lane_)};
  }

  __device__ void decode(Fragments& a) const {
    const StageCodes codes = wait_for_codes();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) codes.fragment(a[step], step);
  }

  __device__ int group_of(int step) const { return step * Encoder::kMmaK >> weights_.group_shift; }

  // The address of this lane's two scales or zeros for a step.
  __device__ uint32_t per_group(uint32_t values, int step) const {
    return values + per_group_ + group_of(step) * kChannels * Decoder::kScaleBytes;
  }

  // A stage is free once each lane of this block, and each warp of any peer, has read its copy.
  __device__ void release(uint32_t empty) const {
    ptx::arrive(empty);
    if (block_.params.geometry.peers == 1) return;
    __syncwarp();
    if (lane_ == 0) ptx::arrive_in_cluster(ptx::in_block(empty, block_.rank ^ 1));
  }

  // Tile j of 8 tokens goes to block j % split, which adds up the ranks' sums in order.
  __device__ void add_up_and_write(const Totals& totals, const gemm::Output& output) const {
    const int split = block_.params.geometry.split;
    constexpr int kSlotBytes = 16 * kConsumerThreads;
    const uint32_t slots = block_.shared + layout_.partials + 16 * (32 * row_ + threadIdx.x % 32);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const int owner = j & (split - 1);
      ptx::send(ptx::in_block(slots + (j - owner + block_.rank) * kSlotBytes, owner),
                bit_cast<uint4>(totals[j]), ptx::in_block(block_.sum_barrier(), owner));
    }
    ptx::wait_barrier(block_.sum_barrier(), 0);

    constexpr int kAtOnce = kTiles / 4;
#pragma unroll 1
    for (int first = 0; first < kTiles; first += kAtOnce * split) {
      Total sums[kAtOnce][4] = {};
#pragma unroll 2
      for (int rank = 0; rank < split; ++rank) {
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          uint32_t words[4];
          ptx::load_vector(words, slots + (first + j * split + rank) * kSlotBytes);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[j][i] += bit_cast<Total>(words[i]);
        }
      }
      output.template write<kAtOnce>([&](int j, int i) { return float(sums[j][i]); },
                                     first + block_.rank, split);
    }
  }

  const Block<kStageK>& block_;
  const Weights& weights_;
  const Layout& layout_;
  const int row_;
  Ring ring_;
  uint32_t lane_, per_group_;
  const LevelsInShared levels_;
  const float* built_levels_ = nullptr;
};

template <class Decoder, class Encoder, int kTokens, Span kSpan>
__global__ void __launch_bounds__(kThreads, 1) kernel(JAXQ_GRID_CONSTANT const Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  constexpr int kInputs = stage_inputs(kTokens, Encoder::kBits);
  const Block<kInputs> block(params, ptx::uniform(ptx::shared_address(shared)));
  const Geometry& g = params.geometry;
  const int warp = ptx::warp_index();

  if (ptx::elect_one()) {
    if (warp == 0) ptx::prefetch_tensor_map(&params.x);
    // Each initialization stalls, so the warps share them out.
    Ring ring = block.ring();
    for (ring.slot = warp; ring.slot < ring.depth; ring.slot += kThreads / 32) {
      ptx::init_barrier(ring.full(), fills_per_stage(params.parts[0].weights));
      ptx::init_barrier(ring.empty(), kRows * (32 + g.peers - 1));
    }
    if (warp == kThreads / 32 - 1) {
      ptx::init_barrier(block.sum_barrier(), 1);
      ptx::arrive_expecting(block.sum_barrier(), 4 * kTokens * kChannels);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::cluster_arrive_relaxed();
  ptx::cluster_wait();
  if (warp == 1 || warp >= 4) ptx::wait_for_previous_kernel();

  constexpr bool kNeedsMost = kTokens == 256 || kSpan != Span::kAll;
  if (warp < 4) {
    ptx::give_up_registers<kNeedsMost ? 40 : 56>();
    if (warp == 0) load_codes<Decoder, kInputs, kTokens>(block);
    if (warp == 2) load_scales_and_zeros<Decoder, kInputs, kTokens>(block);
    if (warp == 1) load_inputs<kInputs, stage_lines(kTokens, Encoder::kBits), kTokens>(block);
  } else {
    ptx::claim_registers<kNeedsMost ? 232 : 224>();
    Consumer<Decoder, Encoder, kTokens, kSpan> consumer(block, warp - 4);
    block.template for_each_tile<kTokens>([&](const Tile& tile) { consumer.run(tile); });
    consumer.finish();
  }
#endif
}

}  // namespace jaxq::cuda::wgmma
