// The GEMM for every card with tensor cores: ldmatrix and mma.sync.
//
// A block does one job, of 256 channels by up to 128 tokens. Its eight warps all load, and each
// then decodes 32 channels in registers, as the A operand, and multiplies them by all of the
// tokens.
#pragma once

#include <algorithm>

#include "cuda/gemm/exchange.cuh"
#include "cuda/gemm/mma_loader.cuh"
#include "cuda/sums.cuh"

namespace jaxq::cuda::mma {

template <class Decoder, class Encoder, Span kSpan, int kShape>
class Block {
  static constexpr int kTokens =
      max_tokens(kShape, kArchitecture, Encoder::kPlanes, Encoder::kBits, kSpan);
  static constexpr int kChunks = kTokens / gemm::kChunkTokens, kTiles = gemm::kChunkTiles;
  using StageLoader = Loader<Decoder, Encoder, kTokens, kSpan != Span::kAll>;
  static constexpr int kStageK = StageLoader::kStageK, kSteps = kStageK / Encoder::kMmaK;
  using Table = LevelsInRegisters<Decoder, typename Encoder::Element>;
  using StageCodes = Codes<Decoder, Encoder, kStageK, Table>;
  using ChunkSums = Sums<Encoder, kWarpRows, kTiles>;

 public:
  __device__ Block(const gemm::Params& params, uint32_t shared)
      : params_(params),
        job_(gemm::find_job(params, blockIdx.x)),
        operands_(job_.operands(params)),
        weights_(params.parts[0].weights),
        shared_(shared),
        row_(threadIdx.x / 32 * kWarpRows),
        groups_(params, row_) {}

  __device__ void run() const {
    if (!job_.batch.has_product()) {
      return write_zeros(operands_, job_.first_row * kTileN, kRows * kTileN, threadIdx.x, kThreads);
    }
    const Table levels(operands_.levels());
    if constexpr (kSpan == Span::kAll) {
      ChunkSums sums[kChunks];
      float shortfall;
      visit_dequantizer<Decoder, Encoder>(weights_, [&](auto tag) {
        using Dequantizer = typename decltype(tag)::Type;
        shortfall = Dequantizer::kShortfall;
        if (Dequantizer::kOftenInLargeGroups && StageLoader::Groups::count(weights_) == 1) {
          add_directly<Dequantizer, 1>(sums, levels);
        } else {
          add_directly<Dequantizer, kSteps>(sums, levels);
        }
      });
      finish(shortfall, [&](int row, int tile, int i) {
        return sums[tile / kTiles].at(row, tile % kTiles, i);
      });
    } else {
      float totals[kWarpRows][kChunks * kTiles][4] = {};
      for_each_stage(
          [&](uint32_t stage, auto midway) { add_by_spans(totals, stage, levels, midway); });
      finish(1, [&](int row, int tile, int i) { return totals[row][tile][i]; });
    }
  }

 private:
  template <class Body>
  __device__ void for_each_stage(Body body) const {
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row)
      gemm::Output::prefetch(operands_, job_.first_row + row_ + row);
    const StageLoader loader(params_, job_, operands_);
    if constexpr (kArchitecture >= 80) {
      stream_through_ring(params_, job_, loader, shared_, body);
    } else {
      stream_through_registers(job_, loader, shared_, body);
    }
  }

  // A stage needs kSpans dequantizers.
  template <class Dequantizer, int kSpans>
  __device__ void add_directly(ChunkSums (&sums)[kChunks], const Table& levels) const {
    constexpr int kAtOnce = std::min(kSteps, 4);
    for_each_stage([&](uint32_t stage, auto midway) {
      auto dequantizers_of = [&](int row) {
        return groups_.template dequantizers<Dequantizer, kSpans>(stage, threadIdx.x, row);
      };
      const StageCodes codes[] = {codes_of(stage, 0, levels), codes_of(stage, 1, levels)};
      const decltype(dequantizers_of(0)) dequantizers[] = {dequantizers_of(0), dequantizers_of(1)};
#pragma unroll
      for (int first = 0; first < kSteps; first += kAtOnce) {
        uint32_t a[kWarpRows][kAtOnce][4];
#pragma unroll
        for (int i = 0; i < kWarpRows * kAtOnce; ++i) {
          const int row = i % kWarpRows, step = first + i / kWarpRows;
          dequantizers[row][step % kSpans].fragment(a[row][step - first], codes[row], step);
        }
        if (first == 0) midway();
        for_each_chunk([&](int chunk) { multiply(sums[chunk], a, stage, chunk, first); });
      }
    });
  }

  // With zeros, a second pass with fragments of ones gives the sums of x.
  template <class Midway>
  __device__ void add_by_spans(float (&totals)[kWarpRows][kChunks * kTiles][4], uint32_t stage,
                               const Table& levels, Midway midway) const {
    // Turing lacks the registers for a whole stage's fragments beside two planes of sums.
    constexpr int kMostSteps = kArchitecture < 80 ? kSteps / Encoder::kPlanes : kSteps;
    constexpr int kSpanSteps =
        kSpan == Span::kSmall ? kSmallestQuantizedGroup / Encoder::kMmaK : kMostSteps;
#pragma unroll 1
    for (int for_zeros = 0; for_zeros <= has_zeros<Decoder>(weights_); ++for_zeros) {
      const StageCodes codes[] = {codes_of(stage, 0, levels), codes_of(stage, 1, levels)};
#pragma unroll
      for (int first = 0; first < kSteps; first += kSpanSteps) {
        uint32_t a[kWarpRows][kSpanSteps][4];
        gemm::StageScales scales[kWarpRows];
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) {
          scales[row] = groups_.span_scales(stage, first, for_zeros, row);
#pragma unroll
          for (int step = 0; step < kSpanSteps; ++step) {
            codes[row].fragment(a[row][step], first + step);
            if (for_zeros) StageCodes::ones(a[row][step]);
          }
        }
        if (first == 0 && !for_zeros) midway();
        for_each_chunk([&](int chunk) {
          ChunkSums sums;
          multiply(sums, a, stage, chunk, first);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            const float2 tokens = scales[0].of_tokens(chunk * kTiles + tile);
#pragma unroll
            for (int row = 0; row < kWarpRows; ++row) {
              scales[row].add_tile(totals[row][chunk * kTiles + tile], tokens,
                                   [&](int i) { return sums.span_sum(tile, i, row); });
            }
          }
        });
      }
    }
  }

  template <class Body>
  __device__ void for_each_chunk(Body body) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && chunk * gemm::kChunkTokens >= job_.batch.tokens) break;
      body(chunk);
    }
  }

  template <int kCount>
  __device__ static void multiply(ChunkSums& sums, const uint32_t (&a)[kWarpRows][kCount][4],
                                  uint32_t stage, int chunk, int first_step) {
    using Rows = typename StageLoader::Rows;
    // A lone step's ldmatrix takes the addresses of half of the lanes.
    const uint32_t own =
        stage + Rows::offset(threadIdx.x % 8, threadIdx.x % (kCount % 2 ? 16 : 32) / 8 * 16);
    sums.template add<kCount>(
        [&](uint32_t (&fragment)[4], int row, int step) { memcpy(fragment, a[row][step], 16); },
        [&](int tile, int plane, int step) {
          return Rows::move(own, 8 * (chunk * kTiles + tile),
                            plane * StageLoader::kPlaneBytes + 32 * (first_step + step));
        });
  }

  template <class Sum>
  __device__ void finish(float shortfall, Sum sum) const {
    gemm::finish_job<kWarpRows, kChunks * kTiles>(
        params_, job_, row_, shortfall * missing_factor<Decoder, Encoder>(weights_), sum);
  }

  __device__ StageCodes codes_of(uint32_t stage, int row, const Table& levels) const {
    return {stage + params_.layout.codes + (row_ + row) * StageCodes::kTileBytes,
            kRows * StageCodes::kTileBytes, levels};
  }

  const gemm::Params& params_;
  const gemm::Job job_;
  const Operands operands_;
  const Weights& weights_;
  const uint32_t shared_;
  const int row_;  // This warp's first, in the block.
  const typename StageLoader::Groups groups_;
};

template <class Decoder, class Encoder, Span kSpan, int kShape = gemm::kGeneralShape>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(JAXQ_GRID_CONSTANT const gemm::Params params) {
  if constexpr (kArchitecture >= kFirstToMultiply<typename Encoder::Element> &&
                !(kHasWgmma && kShape == kOneChunkShape)) {
    extern __shared__ __align__(128) char shared[];
    Block<Decoder, Encoder, kSpan, kShape>(params, ptx::uniform(ptx::shared_address(shared))).run();
  }
}

}  // namespace jaxq::cuda::mma
