// The kernel for a lone token with integer activations. Each weight is used once, so it goes from
// memory to the dot product without a panel. The bits are those of the other kernels.
#pragma once

#include "cpu/dot/panel.h"

namespace jaxq::cpu::JAXQ_ISA {

template <class Instruction, class Unpacker>
class LoneToken {
  using Decoder = typename Unpacker::Decoder;
  using Row = CodeRow<Instruction>;
  using Dots = Ints[kTileVectors];

  static constexpr int kStretches = Decoder::kTileK / kStretchK;
  static constexpr int kStretchSteps = kStretchK / Instruction::kStepK;
  static constexpr bool kWidensEachStep =
      Instruction::kSumsInShorts && steps_in_shorts(Unpacker::kOffset) < kStretchSteps;

 public:
  // sums[channels] += x @ block
  template <class Sum>
  JAXQ_NOINLINE static void accumulate(const Unpacker unpacker, const Operands& operands,
                                       const Tokens& tokens, Sum* sums) {
    const Weights& w = operands.weights;
    const int tiles = ceil_div(operands.block.channels, kTileN);
    const int tiles_ahead = min(tiles, 2);  // How far across it prefetches.
    for (int k = 0; k < w.k; k += kDepth) {
      const Row& x = *tokens.rows_at<Row>(k);
      const int k_below = k + kDepth < w.k ? k + kDepth : k;
      Column column(operands, k, 0), upcoming(operands, k, tiles_ahead * kTileN);
      for (int tile = 0; tile < tiles; ++tile, column.step_across(), upcoming.step_across()) {
        // After the block's last channels come its first, further down if K goes on.
        if (tile + tiles_ahead == tiles) upcoming = {operands, k_below, 0};
        add_column(unpacker, column, upcoming, x, sums + tile * kTileN);
      }
    }
  }

 private:
  // A tile and those below it, for kDepth inputs. Reading them in turn keeps several of the
  // processor's prefetchers busy, which is a third faster than one run through memory.
  struct Column {
    JAXQ_INLINE Column(const Operands& operands, int k, int channel)
        : weights(&operands.weights),
          words(operands.codes<Decoder>(k, channel)),
          first_group(operands.group_index(k, channel)),
          depth(min(kDepth, weights->k - k)) {}

    JAXQ_INLINE void step_across() { words += Decoder::kTileWords, first_group += kTileN; }

    const Weights* weights;
    const uint32_t* words;
    int64_t first_group;  // In the scales and the zeros.
    int depth;
  };

  // Calls use(the dots of its stretches, the inputs so far, whether it is the last) for each tile.
  template <class Use>
  JAXQ_INLINE static void for_each_tile(const Unpacker& unpacker, const Column& column,
                                        const Column& upcoming, const Row& x, Use use) {
    const int64_t pitch = int64_t{column.weights->n_tiles} * Decoder::kTileWords;
    const uint32_t *tile = column.words, *ahead = upcoming.words;
    const auto *codes = x.codes, *end = codes + column.depth;
    JAXQ_KEEP_LOOP
    do {
      prefetch_tile<Decoder>(ahead);
      Dots stretches[kStretches] = {};
      multiply_tile(unpacker, tile, codes, stretches);
      tile = opaque(tile + pitch), ahead = opaque(ahead + pitch);
      codes = opaque(codes + Decoder::kTileK);
      use(stretches, int(codes - x.codes), codes >= end);
    } while (codes < end);
  }

  // Adds up neighbours until each part is a group or the whole tile, and calls use(part, is whole).
  template <int kParts = kStretches, class Use>
  JAXQ_INLINE static void for_each_part(Dots (&parts)[kStretches], int group_k, Use use) {
    if constexpr (kParts > 1) {
      if (group_k > Decoder::kTileK / kParts) {
        JAXQ_UNROLL
        for (int i = 0; i < kParts / 2 * kTileVectors; ++i) {
          const int part = i / kTileVectors, v = i % kTileVectors;
          parts[part][v] = parts[2 * part][v] + parts[2 * part + 1][v];
        }
        return for_each_part<kParts / 2>(parts, group_k, use);
      }
    }
    JAXQ_UNROLL
    for (int part = 0; part < kParts; ++part) use(parts[part], kParts == 1);
  }

  JAXQ_INLINE static void multiply_tile(const Unpacker& unpacker, const uint32_t* tile,
                                        const typename Instruction::Code* x,
                                        Dots (&stretches)[kStretches]) {
    for_each_step<Instruction>(unpacker, tile, [&](int v, int step, Words weights) JAXQ_INLINED {
      const auto* inputs = x + step * Instruction::kStepK;
      Ints& dot = stretches[step / kStretchSteps][v];
      if constexpr (kWidensEachStep) {
        Ints shorts{};
        add_step<Instruction>(shorts, weights, inputs);
        dot += Instruction::widen(shorts);
      } else {
        add_step<Instruction>(dot, weights, inputs);
      }
    });
    if constexpr (Instruction::kSumsInShorts && !kWidensEachStep) {
      JAXQ_UNROLL
      for (int i = 0; i < kStretches * kTileVectors; ++i) {
        Ints& dot = stretches[i / kTileVectors][i % kTileVectors];
        dot = Instruction::widen(dot);
      }
    }
  }

  JAXQ_INLINE static Floats load_any_scales(const char* from, ScaleType type) {
    if constexpr (Decoder::kScaleBytes == 2) return load_scales<ScaleType::kF16>(from);
    return type == ScaleType::kE8m0 ? load_scales<ScaleType::kE8m0>(from)
                                    : load_scales<ScaleType::kE4m3>(from);
  }

  // For weights in groups.
  JAXQ_INLINE static void add_column(const Unpacker& unpacker, const Column& column,
                                     const Column& upcoming, const Row& x, float* sums) {
    const Weights& w = *column.weights;
    const int group_k = 1 << w.group_shift;
    const int64_t pitch = int64_t{w.n_tiles} * kTileN;
    const int64_t last = column.first_group + ((column.depth - 1) >> w.group_shift) * pitch;
    const int64_t ahead = upcoming.first_group - column.first_group;
    const auto* scales = static_cast<const char*>(w.group_scales);
    const uint16_t* zeros = Decoder::kHasZeros ? w.zeros : nullptr;

    int64_t index = column.first_group;
    const TokenGroup* group = x.groups;
    Floats totals[kTileVectors] = {};
    auto end_group = [&](const Dots& dots) JAXQ_INLINED {
      __builtin_prefetch(scales + (index + ahead) * Decoder::kScaleBytes);
      JAXQ_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = index + v * kLanes;
        const Floats scale = load_any_scales(scales + at * Decoder::kScaleBytes, w.scale_type);
        const Ints dot = dots[v] + group->start;
        if (__builtin_expect(!zeros, 1)) {
          GroupScaler<Instruction, false>(scale, Floats{}).add(totals[v], dot, *group);
        } else {
          __builtin_prefetch(zeros + at + ahead);
          const Floats zero = from_f16(load<Shorts>(zeros + at));
          GroupScaler<Instruction, true>(scale, zero).add(totals[v], dot, *group);
        }
      }
      ++group, index = min(index + pitch, last);  // The padding past K takes the last group's.
    };

    Dots open = {};  // Of a group that spans tiles.
    for_each_tile(
        unpacker, column, upcoming, x, [&](auto& stretches, int k, bool is_last) JAXQ_INLINED {
          for_each_part(stretches, group_k, [&](const Dots& dots, bool is_whole) JAXQ_INLINED {
            if (!is_whole) return end_group(dots);
            add_dots(open, dots);
            if (k & (group_k - 1) && !is_last) return;
            end_group(open);
            JAXQ_UNROLL
            for (Ints& dot : open) dot = Ints{};
          });
        });
    JAXQ_UNROLL
    for (int v = 0; v < kTileVectors; ++v, sums += kLanes) {
      store(sums, load<Floats>(sums) + totals[v]);
    }
  }

  // For weights without.
  JAXQ_INLINE static void add_column(const Unpacker& unpacker, const Column& column,
                                     const Column& upcoming, const Row& x, double* sums) {
    Dots whole = {};
    for_each_tile(unpacker, column, upcoming, x, [&](auto& stretches, int, bool) JAXQ_INLINED {
      JAXQ_UNROLL
      for (const Dots& dots : stretches) add_dots(whole, dots);
    });
    const uint16_t* stored = column.weights->zeros;
    JAXQ_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Floats zeros;
      if (stored) zeros = from_f16(load<Shorts>(stored + column.first_group + v * kLanes));
      add_exactly(sums + v * kLanes, whole[v] + x.groups[0].start, x.groups[0],
                  stored ? &zeros : nullptr);
    }
  }

  JAXQ_INLINE static void add_dots(Dots& sums, const Dots& dots) {
    JAXQ_UNROLL
    for (int v = 0; v < kTileVectors; ++v) sums[v] += dots[v];
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
