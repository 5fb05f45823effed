// The warps of the wgmma kernel that multiply. Each holds one row of a tile.
#pragma once

#include <algorithm>

#include "cuda/gemm/exchange.cuh"
#include "cuda/gemm/wgmma_outbox.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace jaxq::cuda::wgmma {

#ifndef TURNS
#define TURNS true
#define AT 16
#define AHEAD 0
#define EARLY 2
#endif

// kTokens is kWideTokens or kTallTokens.
template <class Decoder, class Encoder, int kTokens, Span kSpan>
class Consumer {
 public:
  static constexpr int kLines = stage_lines(kTokens, Encoder::kBits);
  static constexpr int kStageK = stage_inputs(kTokens, Encoder::kBits);
  static constexpr bool kScalesSpans = kSpan == Span::kScaled || kSpan == Span::kSmall;
  using Groups = gemm::StageGroups<Decoder, Encoder, kStageK, max_rows(kTokens)>;

 private:
  using Element = typename Encoder::Element;
  // A stage that is half as long as a tile holds the whole tile.
  using StageCodes = Codes<Decoder, Encoder, std::max(kStageK, Decoder::kTileK)>;
  static constexpr bool kTall = kTokens == kTallTokens;
  static constexpr int kTiles = kTokens / 8, kSteps = 4;  // A step is one wgmma, of a line's four.
  static constexpr int kChunkTiles = gemm::kChunkTiles;
  // Left alone, two warpgroups' wgmmas interleave and end together, and then both scale their sums
  // while the tensor cores idle.
  static constexpr bool kTakesTurns = kTall && kSpan != Span::kAll && TURNS;
  static constexpr int kFirstTurn = 1;  // The barrier that warpgroup 0 waits on, before 1's.
  static constexpr int kLevelsBarrier = 3;
  // A tall tile's codes are read while the line before still runs. If reading them finishes the
  // fragments, ptxas 13.0 puts those in the very registers that the line is using. Scaling them, if
  // only by 1, makes each line's registers anew once they are free.
  static constexpr bool kAlwaysScaled = kTall && StageCodes::kHoldsFragments;
  using Total = std::conditional_t<kSpan == Span::kAll, typename Encoder::Sum, float>;
  using Totals = Total[kTiles][4];
  using Fragments = uint32_t[kSteps][4];
  static_assert(Encoder::kPlanes == 1, "wgmma takes one plane of activations");
  static_assert(Encoder::kBits == 8 || kSpan == Span::kAll, "16-bit weights carry their scales");

 public:
  __device__ Consumer(const Block& block, int row)
      : block_(block),
        geometry_(block.params.geometry),
        weights_(block.params.parts[0].weights),
        row_(row),
        ring_(block.ring()),
        lane_(threadIdx.x % 32),
        groups_(block.params, row),
        levels_(block.shared + block.params.layout.levels) {
    ptx::keep(lane_);
    if (kTakesTurns && row >= 4) pass_turn();
  }

  __device__ void run(const Job& job) {
    const Operands operands = job.operands(block_.params);
    if (ptx::uniform(!operands.batch.has_product())) {
      return write_zeros(operands, job.first_row * kTileN, geometry_.rows * kTileN,
                         32 * row_ + lane_, 32 * geometry_.rows);
    }
    gemm::Output::prefetch(operands, job.first_row + row_);
    if constexpr (Decoder::kHasTable) build_levels(operands.levels());
    const int tokens = ptx::uniform(operands.batch.tokens);
    const int stages = ptx::uniform(job.end_input - job.first_input) / kStageK;

    Totals totals = {};
    float shortfall = 1;
    if constexpr (kSpan == Span::kAll) {
      visit_dequantizer<Decoder, Encoder, kAlwaysScaled>(weights_, [&](auto tag) {
        using Dequantizer = typename decltype(tag)::Type;
        shortfall = Dequantizer::kShortfall;
        if constexpr (kTall) {
          sum_tall<Dequantizer>(totals, stages);
        } else if (Dequantizer::kOftenInLargeGroups && Groups::count(weights_) == 1) {
          sum_wide<Dequantizer, 1>(totals, stages, tokens);
        } else {
          sum_wide<Dequantizer, kLines * kSteps>(totals, stages, tokens);
        }
      });
    } else {
      sum_by_spans(totals, stages, tokens);
    }
    gemm::finish_job<1, kTiles>(block_.params, job, row_, shortfall * missing_factor<Decoder, Encoder>(weights_),
                                [&](int, int j, int i) { return totals[j][i]; }, Outbox(block_, job, row_));
  }

  // Takes any last turn, and waits for the peer, which may still be releasing this block's stages.
  __device__ void finish() {
    ptx::wait_for_box_reads();
    if (kTakesTurns && row_ < 4) ptx::sync_warps(kFirstTurn, 8);
    if (geometry_.peers == 1) return;
    for (int i = 0; i < ring_.depth; ++i, ring_.advance()) ring_.wait_empty();
  }

 private:
  __device__ void build_levels(const float* table) {
    if (table == built_levels_) return;
    built_levels_ = table;
    const int warps = geometry_.rows;
    ptx::sync_warps(kLevelsBarrier, warps);
    LevelsInShared::build<Element>(block_.shared + block_.params.layout.levels, table, row_, warps);
    ptx::sync_warps(kLevelsBarrier, warps);
  }

  // The tensor cores sum all of K, and serve the other warpgroups while this one decodes. A stage
  // needs kSpans dequantizers.
  template <class Dequantizer, int kSpans>
  __device__ void sum_wide(Totals& totals, int stages, int tokens) {
    ptx::pin(totals);
#pragma unroll 1
    for (; stages > 0; --stages, ring_.advance()) {
      const uint32_t stage = block_.stage(ring_);
      const StageCodes codes = wait_for_codes();
      const auto dequantizers = groups_.template dequantizers<Dequantizer, kSpans>(stage, lane_);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        Fragments a;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int in_stage = line * kSteps + step;
          dequantizers[in_stage % kSpans].fragment(a[step], codes, in_stage);
        }
        add_line(totals, a, stage + line * geometry_.tokens * kLineBytes, tokens);
      }
      release(ring_.empty());
    }
  }

  // With the narrowest instruction that holds `tokens`.
  template <int kUsed = kChunkTiles>
  __device__ void add_line(Totals& totals, const Fragments& a, uint32_t x, int tokens) const {
    if constexpr (kUsed < kTiles) {
      if (tokens > 8 * kUsed) return add_line<kUsed + kChunkTiles>(totals, a, x, tokens);
    }
    multiply<kSteps, kUsed>(totals, a, x, true);
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
  }

  // The tensor cores sum all of K. One stage is decoded while they work on the one before.
  template <class Dequantizer>
  __device__ void sum_tall(Totals& totals, int stages) {
    Fragments even, odd;
    uint32_t previous = 0;
    auto do_stage = [&](Fragments& a, int parity) {
      const int skipped = kStageK < Decoder::kTileK ? parity * kSteps : 0;
      const uint32_t stage = block_.stage(ring_);
      const StageCodes codes = wait_for_codes();
      const auto dequantizers = groups_.template dequantizers<Dequantizer, kSteps>(stage, lane_);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        dequantizers[step].fragment(a[step], codes, skipped + step);
      multiply<kSteps, kTiles>(totals, a, stage, true);
      ptx::wgmma_wait<1>();
      if (previous) release(previous);
      previous = ring_.empty();
      ring_.advance();
    };

    ptx::pin(totals);
#pragma unroll 1
    for (; stages >= 2; stages -= 2) do_stage(even, 0), do_stage(odd, 1);
    if (kStageK == kPadK && stages) do_stage(even, 0);  // Shorter stages come in pairs.
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    release(previous);
  }

  // Each span's sums are scaled and added to float32 totals, while other warpgroups have the tensor
  // cores. With zeros, a second pass with fragments of ones gives the sums of x.
  __device__ void sum_by_spans(Totals& totals, int stages, int tokens) {
    constexpr int kSpanSteps = kSpan == Span::kSmall ? 1 : kSteps;
    const int passes = kScalesSpans && has_zeros<Decoder>(weights_) ? 2 : 1;
#pragma unroll 1
    for (; stages > 0; --stages, ring_.advance()) {
      const uint32_t stage = block_.stage(ring_);
      const StageCodes codes = wait_for_codes();
      Fragments a;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) codes.fragment(a[step], step);
#pragma unroll 1
      for (int for_zeros = 0; for_zeros < passes; ++for_zeros) {
#pragma unroll
        for (int step = 0; step < kSteps; step += kSpanSteps) {
          SpanScales scales{};
          if constexpr (kScalesSpans) scales = groups_.span_scales(stage, step, for_zeros);
          add_span<kSpanSteps>(totals, a + step, stage + 32 * step, scales, tokens);
        }
        if (for_zeros + 1 == passes) break;
#pragma unroll
        for (auto& fragment : a) StageCodes::ones(fragment);
      }
      release(ring_.empty());
    }
  }

  // It takes as many tokens at a time as the registers can hold sums for, beside the totals.
  template <int kCount>
  __device__ void add_span(Totals& totals, const uint32_t (*a)[4], uint32_t x,
                           const SpanScales& scales, int tokens) const {
    constexpr int kAtOnce = kTall ? AT : kChunkTiles, kAhead = kTall ? AHEAD : 0;
    typename Encoder::Sum buffers[1 + kAhead][kAtOnce][4];
    auto start = [&](int first) {
      multiply<kCount, kAtOnce>(buffers[first / kAtOnce % (1 + kAhead)], a, x + 8 * first * kLineBytes, false);
    };
    if (kAhead) start(0);
#pragma unroll
    for (int first = 0; first < kTiles; first += kAtOnce) {
      if (!kTall && first > 0 && 8 * first >= tokens) break;
      auto& sums = buffers[first / kAtOnce % (1 + kAhead)];
      const bool more = first + kAhead * kAtOnce < kTiles;
      if (more) start(first + kAhead * kAtOnce);
      constexpr int kEarly = kTall ? EARLY : 2;
      float2 early[kEarly];
      if constexpr (kScalesSpans) {
#pragma unroll
        for (int j = 0; j < kEarly; ++j) early[j] = scales.of_tokens(first + j);
      }
      more ? ptx::wgmma_wait<kAhead>() : ptx::wgmma_wait<0>();
      ptx::pin(sums);
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        auto sum = [&](int i) { return sums[j][i]; };
        if constexpr (kScalesSpans) {
          scales.add_tile(totals[first + j], j < kEarly ? early[j] : scales.of_tokens(first + j), sum);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[first + j][i] += sum(i);
        }
      }
    }
  }

  // Starts kCount wgmmas for kUsed tiles of 8 tokens, on x from shared address `x` on.
  template <int kCount, int kUsed, class Sum>
  __device__ void multiply(Sum (*sums)[4], const uint32_t (*a)[4], uint32_t x,
                           bool accumulate) const {
    if constexpr (kTakesTurns) ptx::sync_warps(kFirstTurn + row_ / 4, 8);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::wgmma<Element, kUsed>(sums, a[i], ptx::swizzled_rows(x, 32 * i), accumulate || i > 0);
    ptx::wgmma_commit();
    if constexpr (kTakesTurns) pass_turn();
  }

  __device__ void pass_turn() const { ptx::arrive_warps(kFirstTurn + 1 - row_ / 4, 8); }

  __device__ StageCodes wait_for_codes() const {
    ring_.wait_full();
    return {block_.stage(ring_) + block_.params.layout.codes + row_ * StageCodes::kTileBytes,
            geometry_.rows * StageCodes::kTileBytes, levels_, int(lane_)};
  }

  // A stage is free once each lane of this block, and each warp of any peer, has read its copy.
  __device__ void release(uint32_t empty) const {
    ptx::arrive(empty);
    if (geometry_.peers == 1) return;
    __syncwarp();
    if (lane_ == 0) ptx::arrive_in_cluster(ptx::in_block(empty, block_.peer() ^ 1));
  }

  const Block& block_;
  const gemm::Geometry& geometry_;
  const Weights& weights_;
  const int row_;
  Ring ring_;
  uint32_t lane_;
  const Groups groups_;
  const LevelsInShared levels_;
  const float* built_levels_ = nullptr;
};

}  // namespace jaxq::cuda::wgmma
