// The warps of the decode kernel that multiply. Each sums one slice of K for one row of tiles.
#pragma once

#include "cuda/decode/reducer.cuh"
#include "cuda/dequantizer.cuh"
#include "cuda/sums.cuh"

namespace jaxq::cuda::decode {

// kTokenTiles: tiles of 8 tokens.
template <class Decoder, class Encoder, int kTokenTiles, bool kExact, bool kFused>
class Consumer {
  using Element = typename Encoder::Element;
  using StepCodes = Codes<Decoder, Encoder, kStepK>;
  using Totals = Total<kExact>[kTokenTiles][4];
  static constexpr int kMmas = kStepK / Encoder::kMmaK;
  static constexpr int kScaleBytes = kTileN * Decoder::kScaleBytes;  // Of one row and span.
  // Zeros in small groups would double the work on the sums. If x has only 16 bits, the weights are
  // rounded to as many instead, as in the GEMMs.
  static constexpr bool kMayRoundWeights =
      Decoder::kHasZeros && !Encoder::kScaled && Encoder::kPlanes == 1;
  static_assert(StepCodes::kOffset == 0 || !Decoder::kHasZeros, "the sum of x takes no offset");

 public:
  __device__ Consumer(const Block& block, int index)
      : block_(block),
        slice_(index & ((1 << block.geometry.log_local_slices()) - 1)),
        row_(index >> block.geometry.log_local_slices()),
        levels_(block.shared_levels(block.side_of(row_))) {
    if constexpr (Decoder::kHasTable) build_levels(index);
    const int lane = threadIdx.x % 32;
    codes_ =
        (slice_ * (kStepK / Decoder::kTileK) * block.stage_rows() + row_) * StepCodes::kTileBytes;
    per_group_ = (index << block.geometry.log_spans) * kScaleBytes + lane_scale_offset<Decoder>();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      // The last token stands in for missing ones.
      const int token = min(8 * tile + lane % 8, block.tokens - 1);
      x_[tile] = block.layout.x + token * block.layout.x_pitch + slice_ * Encoder::bytes(kStepK) +
                 lane / 8 * 16;
      ptx::keep(x_[tile]);
    }
    lane_ = lane;
    ptx::keep(lane_), ptx::keep(codes_), ptx::keep(per_group_);
    fill_in_registers(less_offset_, uint8_t(-StepCodes::kOffset) * 0x01010101u);
  }

  // The feed hands out its steps in one or more runs, and prepares each.
  template <class Feed>
  __device__ void run(Feed&& feed) const {
    const Reducer<Total<kExact>, kTokenTiles> reducer(block_, row_, slice_);
    Totals totals = {};
#pragma unroll 1
    do {
      feed.prepare();
      if constexpr (kExact) {
        feed.for_each_step([&](Stage stage) { add_exactly(totals, stage); });
      } else if (block_.geometry.log_spans == 0) {
        add_steps<1>(totals, feed);
      } else if (Encoder::kQuantized || block_.geometry.log_spans == 2) {
        add_steps<4>(totals, feed);
      } else if constexpr (!Encoder::kQuantized) {
        add_steps<8>(totals, feed);
      }
    } while (feed.has_more());
    reducer.send(totals);
  }

  // The power of two that the sums lack.
  __device__ static float factor(const Block& block) {
    const Weights& w = block.weights;
    const bool rounds_weights =
        kMayRoundWeights && has_zeros<Decoder>(w) && block.geometry.log_spans > 0;
    return rounds_weights ? missing_factor<Decoder, Encoder>(w)
                          : missing_factor<Decoder, Encoder, float>(w);
  }

 private:
  __device__ void build_levels(int warp) const {
    const int warps = block_.geometry.consumers();
#pragma unroll 1
    for (int side = 0; side < 1 << block_.log_sides; ++side) {
      LevelsInShared::build<Element>(block_.shared_levels(side), block_.side(side).levels(), warp,
                                     warps);
    }
    ptx::sync_warps(kConsumersBarrier, warps);
  }

  // An mma needs its fragment in four neighbouring registers. If the compiler knows that they hold
  // constants, it fills them anew for every mma. So each register's value hangs on a test of its
  // own, which always holds, since N is positive.
  __device__ void fill_in_registers(uint32_t (&fragment)[4], uint32_t word) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = block_.weights.n > -i ? word : word * threadIdx.x;
  }

  template <int kSpans, class Feed>
  __device__ void add_steps(Totals& totals, Feed& feed) const {
    if constexpr (Decoder::kScaleBytes == 1) {
      add_weights<kSpans, ScaledByBytes<Decoder, Element>>(totals, feed);
    } else if (!has_zeros<Decoder>(block_.weights)) {
      feed.for_each_step([&](Stage stage) { add_spans<kSpans, false>(totals, stage); });
    } else if constexpr (kMayRoundWeights && kSpans > 1) {
      add_weights<kSpans, ScaledWithZeros<Decoder, Element, false>>(totals, feed);
    } else {
      uint32_t ones[4];
      fill_in_registers(ones, StepCodes::ones());
      feed.for_each_step([&](Stage stage) { add_spans<kSpans, true>(totals, stage, ones); });
    }
  }

  __device__ void add_exactly(Totals& totals, Stage stage) const {
    const StepCodes codes = codes_of(stage);
    Sums<Encoder, 1, kTokenTiles> sums;
    add_products<kMmas>(sums, stage, 0,
                        [&](uint32_t (&a)[4], int, int i) { codes.template fragment<true>(a, i); });
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) totals[i / 4][i % 4] += sums.span_sum(i / 4, i % 4);
  }

  // The scales go into the fragments, which for e2m1 rounds nothing.
  template <int kSpans, class Dequantizer, class Feed>
  __device__ void add_weights(Totals& totals, Feed& feed) const {
    constexpr int kSpanMmas = kMmas / kSpans;
    // The sums go on from one run to the next, since the lengths of those depend on M.
    auto sums = bit_cast<Sums<Encoder, 1, kTokenTiles>>(totals);
    feed.for_each_step([&](Stage stage) {
      const StepCodes codes = codes_of(stage);
      const SpanDequantizers<Dequantizer, kSpans> dequantizers(
          [&](int span) {
            return Dequantizer(block_.weights,
                               per_group(stage.weights + block_.layout.scales, span),
                               per_group(stage.weights + block_.layout.zeros, span));
          },
          lane_);
      Dequantizer dequantizer;
      add_products<kMmas>(sums, stage, 0, [&](uint32_t (&a)[4], int, int i) {
        if (i % kSpanMmas == 0) dequantizer = dequantizers[i / kSpanMmas];
        dequantizer.fragment(a, codes, i);
      });
    });
    memcpy(totals, &sums, sizeof(sums));
  }

  // Otherwise the codes stay exact, and each span's sums are scaled in float32. With zeros, a
  // second row of fragments, all ones, gives the sums of x.
  template <int kSpans, bool kZeros>
  __device__ void add_spans(Totals& totals, Stage stage, const uint32_t* ones = nullptr) const {
    constexpr int kPieces = is_crowded(kSpans, kZeros) ? 2 : 1;
    constexpr int kSpanMmas = kMmas / kSpans, kPieceMmas = kMmas / kPieces;
    Sums<Encoder, 1 + kZeros, kTokenTiles> sums;
    for_each_piece<kPieces>(stage, [&](const auto& codes, int piece) {
      auto multiply = [&](int first) {
        add_products<std::min(kSpanMmas, kPieceMmas)>(
            sums, stage, piece * kPieceMmas + first, [&](uint32_t (&a)[4], int row, int i) {
              if (row == 0) return codes.template fragment<true>(a, first + i);
              memcpy(a, ones, sizeof(a));
            });
      };
      if constexpr (kSpans < kPieces) multiply(0);  // The span goes on in the next piece.
#pragma unroll
      for (int span = 0; span < kSpans / kPieces; ++span) {
        // With two planes even a piece is too much for ptxas to see at once.
        if (Encoder::kPlanes == 2 && kHasClusters && kPieces > 1 && span > 0) __syncwarp();
        const auto add = scaler<kZeros>(stage, piece * (kSpans / kPieces) + span, kSpans);
        sums = {};
        multiply(span * kSpanMmas);
        add(totals, sums);
      }
    });
    if constexpr (kSpans < kPieces) scaler<kZeros>(stage, 0, kSpans)(totals, sums);
  }

  // Whether the registers cannot hold all that a step could have in flight. scripts/check-spills
  // finds these cases.
  __device__ static constexpr bool is_crowded(int spans, bool has_zeros) {
    if (Encoder::kPlanes == 2) return kTokenTiles == 2 || has_zeros || spans > 1 || !kHasWgmma;
    if (Encoder::kQuantized) return kTokenTiles == 2 && Encoder::kBits == 16;
    constexpr bool kWideCodes = Decoder::kCodeBits > 4 && !Decoder::kDecodesTiles;
    return kWideCodes && (kArchitecture < 80 || (kFused && kTokenTiles == 2 && spans > 1));
  }

  // Calls body(codes, piece). ptxas starts as much at once as it sees, and spills registers for
  // that. A true loop shows it only a piece.
  template <int kPieces, class Body>
  __device__ void for_each_piece(Stage stage, Body body) const {
    if constexpr (kPieces * Decoder::kTileK == kStepK) {
#pragma unroll 1
      for (int tile = 0; tile < kPieces; ++tile) body(codes_of<Decoder::kTileK>(stage, tile), tile);
    } else {
      StepCodes codes = codes_of(stage);
#pragma unroll 1
      for (int piece = 0; piece < kPieces; ++piece, codes.drop_half()) body(codes, piece);
    }
  }

  // Loads a span's scales and zeros. Gives a function that adds its sums to the totals.
  template <bool kZeros>
  __device__ auto scaler(Stage stage, int span, int spans) const {
    const SpanScales scales = scales_of(stage, span, spans);
    float2 zeros{};
    if (kZeros)
      zeros = unpack_halves(ptx::load_word(per_group(stage.weights + block_.layout.zeros, span)));
    return [=](Totals& totals, const Sums<Encoder, 1 + kZeros, kTokenTiles>& sums) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        scales.add_tile(totals[tile], scales.of_tokens(tile), [&](int i) {
          const float sum = sums.span_sum(tile, i);
          return kZeros ? fmaf(i / 2 ? -zeros.y : -zeros.x, sums.span_sum(tile, i % 2, kZeros), sum)
                        : sum;
        });
      }
    };
  }

  // kCount of a step's mmas, from number `first` on, for each of kRows rows of fragments.
  template <int kCount, int kRows, class Fragment>
  __device__ void add_products(Sums<Encoder, kRows, kTokenTiles>& sums, Stage stage, int first,
                               Fragment fragment) const {
    const int plane_bytes = Encoder::bytes(block_.stage_inputs());
    auto token = [&](int tile, int plane, int step) {
      return stage.inputs + x_[tile] + 32 * first + plane * plane_bytes + 32 * step;
    };
    sums.template add<kCount>(fragment, token, StepCodes::kOffset ? less_offset_ : nullptr);
  }

  // Of a step, or of one of its tiles.
  template <int kInputs = kStepK>
  __device__ Codes<Decoder, Encoder, kInputs> codes_of(Stage stage, int tile = 0) const {
    const int stride = block_.stage_rows() * StepCodes::kTileBytes;
    return {stage.weights + codes_ + tile * stride, stride, levels_, int(lane_)};
  }

  __device__ SpanScales scales_of(Stage stage, int span, int spans) const {
    const uint32_t tokens =
        stage.inputs + block_.layout.x_scales + (slice_ * spans + span) * 4 * kMaxTokens;
    __builtin_assume(tokens != 0);
    return {load_scales<Decoder, float, false>(
                block_.weights, per_group(stage.weights + block_.layout.scales, span)),
            Encoder::kQuantized ? tokens : 0};
  }

  // The address of this lane's two scales or zeros.
  __device__ uint32_t per_group(uint32_t values, int span) const {
    return values + per_group_ + span * kScaleBytes;
  }

  const Block& block_;
  const int slice_;  // Among this block's.
  const int row_;    // Among this cluster's.
  const LevelsInShared levels_;
  uint32_t lane_;
  uint32_t codes_, per_group_, x_[kTokenTiles];  // This lane's offsets in a stage.
  uint32_t less_offset_[4];                      // A fragment of minus StepCodes::kOffset.
};

}  // namespace jaxq::cuda::decode
