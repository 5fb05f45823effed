// The GEMM for sm_80 and every later card: cp.async, ldmatrix and mma.sync.
//
// A block multiplies 128 channels by 64 tokens. Its four warps all load, and each then decodes
// 32 channels in registers, as the A operand, and multiplies them by all of the tokens.
#pragma once

#include "cuda/dequantizer.cuh"
#include "cuda/gemm/output.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sums.cuh"

namespace jaxq::cuda::mma {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kWarpRows = 2, kRows = kWarps * kWarpRows;  // Tiles of channels.
constexpr int kTokens = 64, kTiles = kTokens / 8;

// Byte offsets in one stage of shared memory.
template <class Decoder, class Encoder, Span kSpan>
struct Stage {
  static constexpr int kK = Encoder::kBits == 16 ? Decoder::kTileK : 128;
  static constexpr int kLeastSpanK = Encoder::kQuantized ? kSmallestQuantizedGroup : kSmallestGroup;
  static constexpr int kSpans =
      !Encoder::kQuantized || kSpan == Span::kSmall ? kK / kLeastSpanK : 1;
  static constexpr int kRowBytes = Encoder::bytes(kK), kTileBytes = 4 * Decoder::kTileWords;
  static constexpr int kRowScaleBytes = Decoder::kScaleBytes * kTileN;
  static constexpr int kScaleBytes = kRowScaleBytes * kRows;
  // The spare 16 bytes put the eight tokens of an ldmatrix in different banks.
  static constexpr int kPitch = Encoder::kPlanes * kRowBytes + 16;

  static constexpr int kCodes = kTokens * kPitch;                                     // After x.
  static constexpr int kScales = kCodes + kK / Decoder::kTileK * kRows * kTileBytes;  // [span][N]
  static constexpr int kZeros = kScales + kSpans * kScaleBytes;                       // [span][N]
  static constexpr int kXScales = kZeros + kSpans * kScaleBytes;  // [span][token]
  static constexpr int kBytes = kXScales + (Encoder::kQuantized ? kSpans * kTokens * 4 : 0);

  static constexpr int kLeastSharedMemory = 99 * 1024;
  static constexpr int kDepth = 3 * kBytes <= kLeastSharedMemory ? 3 : 2;
  static_assert(kDepth * kBytes <= kLeastSharedMemory, "the ring must fit every supported card");
};

template <class Decoder, class Encoder, Span kSpan>
class Block {
  using S = Stage<Decoder, Encoder, kSpan>;
  using Table = LevelsInRegisters<Decoder, typename Encoder::Element>;
  using StageCodes = Codes<Decoder, Encoder, S::kK, Table>;
  static constexpr int kSteps = S::kK / Encoder::kMmaK, kSpanSteps = kSteps / S::kSpans;
  static_assert(kSpanSteps >= 1, "a span holds at least one mma");

 public:
  __device__ Block(const Problem& problem, uint32_t shared)
      : operands_(problem,
                  find_batch<kTokens>(problem.matmul, blockIdx.y, blockIdx.x % batches(problem))),
        w_(operands_.weights),
        shared_(shared),
        first_row_(blockIdx.x / batches(problem) * kRows),
        row_(threadIdx.x / 32 * kWarpRows) {}

  __device__ void run() const {
    if (!operands_.batch.has_product()) {
      return write_zeros(operands_, first_row_ * kTileN, kRows * kTileN, threadIdx.x, kThreads);
    }
    const Table levels(operands_.levels());
    if constexpr (kSpan == Span::kAll) {
      Sums<Encoder, kWarpRows, kTiles> sums;
      for_each_stage([&](uint32_t stage) {
        visit_dequantizer<Decoder, Encoder>(
            w_, [&](auto tag) { add_directly<typename decltype(tag)::Type>(sums, stage, levels); });
      });
      write([&](int row, int tile, int i) { return float(sums.at(row, tile, i)); });
    } else {
      float totals[kWarpRows][kTiles][4] = {};
      for_each_stage([&](uint32_t stage) {
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row) add_by_spans(totals[row], stage, row, levels);
      });
      write([&](int row, int tile, int i) { return totals[row][tile][i]; });
    }
  }

 private:
  __device__ static unsigned batches(const Problem& problem) {
    return count_batches(problem.matmul, kTokens);
  }

  template <class Body>
  __device__ void for_each_stage(Body body) const {
    const int stages = ceil_div(w_.k, S::kK);
    auto slot = [&](int s) { return shared_ + s % S::kDepth * S::kBytes; };
#pragma unroll 1
    for (int s = 1 - S::kDepth; s < stages; ++s) {
      ptx::wait_copies<S::kDepth - 2>();
      __syncthreads();
      if (const int ahead = s + S::kDepth - 1; ahead < stages) load(slot(ahead), ahead * S::kK);
      ptx::commit_copies();
      if (s >= 0) body(slot(s));
    }
  }

  // Calls copy(line, byte) for each 16 bytes of kLines lines, shared out over the block.
  template <int kLines, int kLineBytes, class Copy>
  __device__ static void for_each_vector(Copy copy) {
    constexpr int kPerLine = kLineBytes / 16, kCount = kLines * kPerLine;
#pragma unroll
    for (int first = 0; first < kCount; first += kThreads) {
      const unsigned vector = first + threadIdx.x;
      if (kCount % kThreads == 0 || vector < kCount)
        copy(vector / kPerLine, vector % kPerLine * 16);
    }
  }

  // Whatever lies outside the operands becomes zeros.
  __device__ void load(uint32_t stage, int k) const {
    const Staged& staged = operands_.staged;
    const Batch& batch = operands_.batch;
    const char* x = operands_.staged_x();
    const int64_t first_byte = int64_t{k} / S::kK * S::kRowBytes;
    for_each_vector<kTokens * Encoder::kPlanes, S::kRowBytes>([&](int line, int byte) {
      const int token = line / Encoder::kPlanes, plane = line % Encoder::kPlanes;
      ptx::copy_async(stage + token * S::kPitch + plane * S::kRowBytes + byte,
                      x + token * staged.pitch + plane * staged.row_bytes + first_byte + byte,
                      token < batch.tokens && first_byte + byte < staged.row_bytes);
    });

    const int rows = min(kRows, w_.n_tiles - first_row_);
    constexpr int kRunBytes = kRows * S::kTileBytes;
    for_each_vector<S::kK / Decoder::kTileK, kRunBytes>([&](int line, int byte) {
      const int tile = k / Decoder::kTileK + line;
      ptx::copy_async(stage + S::kCodes + line * kRunBytes + byte,
                      operands_.codes<Decoder>(tile, first_row_) + byte / 4,
                      tile < w_.k_tiles && byte < rows * S::kTileBytes);
    });

    for_each_vector<S::kSpans, S::kScaleBytes>([&](int span, int byte) {
      const int first = k + span * S::kLeastSpanK;
      auto copy = [&](int offset, const char* source) {
        ptx::copy_async(stage + offset + span * S::kScaleBytes + byte, source + byte,
                        byte < rows * S::kRowScaleBytes);
      };
      if (w_.group_scales) copy(S::kScales, operands_.group_scales<Decoder>(first, first_row_));
      if (has_zeros<Decoder>(w_)) copy(S::kZeros, operands_.zeros(first, first_row_));
    });
    if (!Encoder::kQuantized || !staged.group_scales) return;
    for_each_vector<S::kSpans, 4 * kTokens>([&](int span, int byte) {
      ptx::copy_async(stage + S::kXScales + span * 4 * kTokens + byte,
                      operands_.x_scales(k + span * S::kLeastSpanK) + byte / 4,
                      batch.first_token + byte / 4 < staged.scale_pitch);
    });
  }

  template <class Dequantizer>
  __device__ void add_directly(Sums<Encoder, kWarpRows, kTiles>& sums, uint32_t stage,
                               const Table& levels) const {
    uint32_t a[kWarpRows][kSteps][4];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const StageCodes codes = codes_of(stage, row, levels);
      const SpanDequantizers<Dequantizer, kSteps> dequantizers(
          [&](int step) {
            return Dequantizer(w_, per_group(stage + S::kScales, step, row),
                               per_group(stage + S::kZeros, step, row));
          },
          threadIdx.x);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        dequantizers[step].fragment(a[row][step], codes, step);
    }
    sums.template add<kSteps>(
        [&](uint32_t (&fragment)[4], int row, int step) { memcpy(fragment, a[row][step], 16); },
        [&](int tile) { return x_row(stage, tile); }, S::kRowBytes);
  }

  __device__ void add_by_spans(float (&totals)[kTiles][4], uint32_t stage, int row,
                               const Table& levels) const {
    auto scales = [&](int span) {
      return SpanScales{
          load_scales<Decoder, float, true>(w_, per_group(stage + S::kScales, span, row)),
          w_.group_scales ? stage + S::kXScales + span * 4 * kTokens : 0};
    };
    auto add_span = [&](int span, const SpanScales& factors, auto fragment) {
      Sums<Encoder, 1, kTiles> sums;
      sums.template add<kSpanSteps>(
          fragment, [&](int tile) { return x_row(stage, tile) + 32 * kSpanSteps * span; },
          S::kRowBytes);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        factors.add_tile(totals[tile], factors.of_tokens(tile),
                         [&](int i) { return sums.span_sum(tile, i); });
      }
    };

    const StageCodes codes = codes_of(stage, row, levels);
#pragma unroll
    for (int span = 0; span < S::kSpans; ++span) {
      add_span(span, scales(span), [&](uint32_t (&a)[4], int, int step) {
        codes.fragment(a, span * kSpanSteps + step);
      });
    }
    if (!has_zeros<Decoder>(w_)) return;
#pragma unroll 1
    for (int span = 0; span < S::kSpans; ++span) {
      add_span(span, scales(span).for_zeros(per_group(stage + S::kZeros, span, row)),
               [](uint32_t (&a)[4], int, int) { StageCodes::ones(a); });
    }
  }

  template <class Sum>
  __device__ void write(Sum sum) const {
    const float factor = missing_factor<Decoder, Encoder>(w_);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const int channel = (first_row_ + row_ + row) * kTileN + threadIdx.x % 32 / 4 * 2;
      const gemm::Output output(operands_, channel, factor);
      output.template write<kTiles>([&](int tile, int i) { return sum(row, tile, i); });
    }
  }

  __device__ StageCodes codes_of(uint32_t stage, int row, const Table& levels) const {
    return {stage + S::kCodes + (row_ + row) * S::kTileBytes, kRows * S::kTileBytes, levels};
  }

  __device__ static uint32_t x_row(uint32_t stage, int tile) {
    return stage + (8 * tile + threadIdx.x % 8) * S::kPitch + threadIdx.x % 32 / 8 * 16;
  }

  // The address of this lane's two scales or zeros.
  __device__ uint32_t per_group(uint32_t values, int span, int row) const {
    return values + span * S::kScaleBytes + (row_ + row) * S::kRowScaleBytes +
           lane_scale_offset<Decoder>();
  }

  const Operands operands_;
  const Weights& w_;
  const uint32_t shared_;
  const int first_row_;
  const int row_;  // This warp's first, in the block.
};

template <class Decoder, class Encoder, Span kSpan>
__global__ void __launch_bounds__(kThreads) kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  if constexpr (kArchitecture >= (std::is_same_v<typename Encoder::Element, e4m3> ? 89 : 80)) {
    extern __shared__ __align__(128) char shared[];
    Block<Decoder, Encoder, kSpan>(problem, ptx::shared_address(shared)).run();
  }
}

}  // namespace jaxq::cuda::mma
