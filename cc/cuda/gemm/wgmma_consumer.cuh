// The warps of the wgmma kernel that multiply. Each holds one row of a tile.
#pragma once

#include <algorithm>

#include "cuda/gemm/exchange.cuh"
#include "cuda/gemm/wgmma_loaders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace jaxq::cuda::wgmma {

// What a warp carries from job to job. All else is worked out anew for each: the epilogue needs
// the registers, and what it pushed out would be fetched again in every turn of the main loop.
struct Progress {
  Ring ring;
  const float* built_levels = nullptr;
};

// Does one job. kShape is an index into kShapes.
template <class Decoder, class Encoder, int kShape, Span kSpan>
class Consumer {
 public:
  static constexpr int kTokens = kShapes[kShape].tokens, kRows = kShapes[kShape].rows;
  static constexpr int kLines = stage_lines(kTokens, Encoder::kBits);
  static constexpr int kStageK = stage_inputs(kTokens, Encoder::kBits);
  static constexpr bool kTakesPeers = kShapes[kShape].takes_peers();
  static constexpr bool kScalesSpans = kSpan == Span::kScaled || kSpan == Span::kSmall;
  using Groups = gemm::StageGroups<Decoder, Encoder, kStageK, kRows>;

 private:
  using Element = typename Encoder::Element;
  // A stage that is half as long as a tile holds the whole tile.
  using StageCodes = Codes<Decoder, Encoder, std::max(kStageK, Decoder::kTileK)>;
  static constexpr int kTiles = kTokens / 8, kSteps = 4;  // A step is one wgmma, of a line's four.
  static constexpr int kLevelsBarrier = 1;
  static constexpr bool kIsGeneral = kShape == gemm::kGeneralShape;
  static constexpr bool kOverlaps = kShapes[kShape].overlaps();
  // Codes are read while the line before still runs. If reading them finishes the fragments, ptxas
  // 13.0 puts those in the very registers that the line is using. Scaling them, if only by 1, makes
  // each line's registers anew once they are free.
  static constexpr bool kAlwaysScaled = !kIsGeneral && StageCodes::kHoldsFragments;
  using Total = std::conditional_t<kSpan == Span::kAll, typename Encoder::Sum, float>;
  using Totals = Total[kTiles][4];
  using Fragments = uint32_t[kSteps][4];
  static_assert(Encoder::kPlanes == 1, "wgmma takes one plane of activations");
  static_assert(Encoder::kBits == 8 || kSpan == Span::kAll, "16-bit weights carry their scales");

 public:
  __device__ Consumer(const Block& block, Progress& progress)
      : block_(block),
        geometry_(block.params.geometry),
        weights_(block.params.parts[0].weights),
        row_(ptx::warp_index() - kFirstConsumer),
        ring_(progress.ring),
        built_levels_(progress.built_levels),
        lane_(threadIdx.x % 32),
        groups_(block.params, row_),
        levels_(block.shared + block.params.layout.levels) {
    ptx::keep(lane_);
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
        if (kLines > 1 && Dequantizer::kOftenInLargeGroups && Groups::count(weights_) == 1) {
          sum_directly<Dequantizer, 1>(totals, stages, tokens);
        } else {
          sum_directly<Dequantizer, kLines * kSteps>(totals, stages, tokens);
        }
      });
    } else if (kScalesSpans && has_zeros<Decoder>(weights_)) {
      sum_by_spans<2>(totals, stages, tokens);
    } else {
      sum_by_spans<1>(totals, stages, tokens);
    }
    constexpr int kWholeChunks = ceil_div(kTiles, gemm::kChunkTiles) * gemm::kChunkTiles;
    gemm::finish_job<1, kWholeChunks>(
        block_.params, job, row_, shortfall * missing_factor<Decoder, Encoder>(weights_),
        [&](int, int j, int i) { return j < kTiles ? totals[j][i] : 0; });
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

  // The tensor cores sum all of K. A stage needs kSpans dequantizers.
  template <class Dequantizer, int kSpans>
  __device__ void sum_directly(Totals& totals, int stages, int tokens) {
    ptx::pin(totals);
    if constexpr (kOverlaps) {
      sum_overlapped<Dequantizer, kSpans>(totals, stages);
    } else {
      sum_in_turns<Dequantizer, kSpans>(totals, stages, tokens);
    }
  }

  // The tensor cores serve the other warpgroups while this one decodes. Short tiles have the
  // registers for a whole stage's fragments, and wait only at its end.
  template <class Dequantizer, int kSpans>
  __device__ void sum_in_turns(Totals& totals, int stages, int tokens) {
#pragma unroll 1
    for (; stages > 0; --stages, ring_.advance()) {
      const uint32_t stage = block_.stage(ring_);
      const StageCodes codes = wait_for_codes();
      const auto dequantizers = groups_.template dequantizers<Dequantizer, kSpans>(stage, lane_);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        Fragments a;
        decode<kSpans>(a, codes, dequantizers, line * kSteps, line * kSteps);
        if constexpr (kIsGeneral) {
          ptx::pin(a);  // Or each branch would decode, between its wgmmas.
          add_line(totals, a, x_of(stage, line), tokens);
        } else {
          multiply<kSteps, kTiles>(totals, a, x_of(stage, line), true);
        }
      }
      if constexpr (!kIsGeneral) ptx::wgmma_wait<0>(), ptx::pin(totals);
      release(ring_.empty());
    }
  }

  // With the narrowest instruction that holds `tokens`.
  template <int kUsed = gemm::kChunkTiles>
  __device__ void add_line(Totals& totals, const Fragments& a, uint32_t x, int tokens) const {
    if constexpr (kUsed < kTiles) {
      if (tokens > 8 * kUsed) return add_line<kUsed + gemm::kChunkTiles>(totals, a, x, tokens);
    }
    multiply<kSteps, kUsed>(totals, a, x, true);
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
  }

  // One line is decoded while the tensor cores work on the one before. Here ptxas allows only one
  // width of instruction in a kernel.
  template <class Dequantizer, int kSpans>
  __device__ void sum_overlapped(Totals& totals, int stages) {
    Fragments a[2];
    uint32_t previous = 0;
    auto do_stage = [&](int parity) {
      const int skipped = kStageK < Decoder::kTileK ? parity * kSteps : 0;
      const uint32_t stage = ptx::uniform(block_.stage(ring_));
      const StageCodes codes = wait_for_codes();
      const auto dequantizers = groups_.template dequantizers<Dequantizer, kSpans>(stage, lane_);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        decode<kSpans>(a[parity + line], codes, dequantizers, line * kSteps,
                       skipped + line * kSteps);
        multiply<kSteps, kTiles>(totals, a[parity + line], x_of(stage, line), true);
        ptx::wgmma_wait<1>();
        if (line == 0 && previous) release(previous);
      }
      previous = ring_.empty();
      ring_.advance();
    };

#pragma unroll 1
    for (; stages * kLines >= 2; stages -= 2 / kLines) {
      do_stage(0);
      if constexpr (kLines == 1) do_stage(1);
    }
    if (kLines == 1 && kStageK == kPadK && stages) do_stage(0);  // Shorter stages come in pairs.
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    release(previous);
  }

  // The fragments of a line, whose first step is `in_stage` of the stage and `in_codes` of `codes`.
  template <int kSpans, class Dequantizers>
  __device__ static void decode(Fragments& a, const StageCodes& codes,
                                const Dequantizers& dequantizers, int in_stage, int in_codes) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      dequantizers[(in_stage + step) % kSpans].fragment(a[step], codes, in_codes + step);
  }

  // Each span's sums are scaled and added to float32 totals, while other warpgroups have the tensor
  // cores. With zeros, a second pass with fragments of ones gives the sums of x.
  template <int kPasses>
  __device__ void sum_by_spans(Totals& totals, int stages, int tokens) {
    constexpr int kSpanSteps = kSpan == Span::kSmall ? 1 : kSteps;
#pragma unroll 1
    for (; stages > 0; --stages, ring_.advance()) {
      const uint32_t stage = ptx::uniform(block_.stage(ring_));
      const StageCodes codes = wait_for_codes();
      Fragments a;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) codes.fragment(a[step], step);
#pragma unroll 1
      for (int for_zeros = 0; for_zeros < kPasses; ++for_zeros) {
#pragma unroll
        for (int step = 0; step < kSteps; step += kSpanSteps) {
          gemm::StageScales scales{};
          if constexpr (kScalesSpans) scales = groups_.span_scales(stage, step, for_zeros);
          add_span<kSpanSteps>(totals, a + step, stage + 32 * step, scales, tokens);
        }
        if (for_zeros + 1 == kPasses) break;
#pragma unroll
        for (auto& fragment : a) StageCodes::ones(fragment);
      }
      release(ring_.empty());
    }
  }

  // It takes as many tokens at a time as the registers can hold sums for, beside the totals. If
  // there is room, the next ones are multiplied meanwhile.
  template <int kCount>
  __device__ void add_span(Totals& totals, const uint32_t (*a)[4], uint32_t x,
                           const gemm::StageScales& scales, int tokens) const {
    constexpr bool kCrowded = kSpan == Span::kSmall && Decoder::kBits == 8;
    constexpr int kAhead = kOverlaps && kTokens > 128;
    constexpr int kAtOnce = kAhead ? 8 : kOverlaps ? kTiles : kCrowded ? 2 : 4;
    typename Encoder::Sum buffers[1 + kAhead][kAtOnce][4];
    auto sums_from = [&](int first) -> auto& { return buffers[first / kAtOnce % (1 + kAhead)]; };
    auto start = [&](int first) {
      multiply<kCount, kAtOnce>(sums_from(first), a, x + 8 * first * kLineBytes, false);
    };
    if (kAhead) start(0);
#pragma unroll
    for (int first = 0; first < kTiles; first += kAtOnce) {
      if (!kOverlaps && first > 0 && 8 * first >= tokens) break;
      // Loads queue behind a wgmma's reading of x, so the tokens' scales go first if there is room.
      float2 of_tokens[kAtOnce];
      auto load_scales = [&](int j) { of_tokens[j] = scales.of_tokens(first + j); };
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (kScalesSpans && kOverlaps) load_scales(j);
      }
      const bool more = first + kAhead * kAtOnce < kTiles;
      if (more) start(first + kAhead * kAtOnce);
      more ? ptx::wgmma_wait<kAhead>() : ptx::wgmma_wait<0>();
      auto& sums = sums_from(first);
      ptx::pin(sums);
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        auto sum = [&](int i) { return sums[j][i]; };
        if constexpr (kScalesSpans) {
          if (!kOverlaps) load_scales(j);
          scales.add_tile(totals[first + j], of_tokens[j], sum);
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
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::wgmma<Element, kUsed>(sums, a[i], ptx::swizzled_rows(x, 32 * i), accumulate || i > 0);
    ptx::wgmma_commit();
  }

  __device__ uint32_t x_of(uint32_t stage, int line) const {
    return stage + line * geometry_.tokens * kLineBytes;
  }

  __device__ StageCodes wait_for_codes() const {
    ring_.wait_full();
    return {block_.stage(ring_) + block_.params.layout.codes + row_ * StageCodes::kTileBytes,
            geometry_.rows * StageCodes::kTileBytes, levels_, int(lane_)};
  }

  __device__ bool has_peer() const { return kTakesPeers && geometry_.peers > 1; }

  // A stage is free once each lane of this block, and each warp of any peer, has read its copy.
  __device__ void release(uint32_t empty) const {
    ptx::arrive(empty);
    if (!has_peer()) return;
    __syncwarp();
    if (lane_ == 0) ptx::arrive_in_cluster(ptx::in_block(empty, block_.peer() ^ 1));
  }

  const Block& block_;
  const gemm::Geometry& geometry_;
  const Weights& weights_;
  const int row_;
  Ring& ring_;
  const float*& built_levels_;
  uint32_t lane_;
  const Groups groups_;
  const LevelsInShared levels_;
};

}  // namespace jaxq::cuda::wgmma
