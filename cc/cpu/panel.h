// The kernel for many tokens: a panel of weights is decoded into the L1 cache once, and all of
// the block's tokens then meet it in an ordinary float32 GEMM microkernel.
#pragma once

#include "cpu/strip.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kPanelVectors = 2 * kLanes < kTileN ? kTileN / kLanes : 2;

constexpr int kPanelChannels = kPanelVectors * kLanes;

// (code - zero) * group scale, by input and channel.
using Panel = Floats[kDepth][kPanelVectors];

template <class Encoding>
void decode_panel(const Region& region, Panel& panel) {
  using Codes = TileCodes<typename Encoding::Decoder>;
  Strip<Encoding, kPanelVectors> strip(region);
  strip.for_each_span([&](Span span) {
    for (int run = span.first_run; run < span.end_run; ++run) {
      strip.prefetch(run);
      auto* rows = panel + span.tile_offset + Codes::first_input(run);
      JAXQ_UNROLL
      for (int i = 0; i < Codes::kRunK; ++i) {
        JAXQ_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          rows[Codes::input_offset(i)][v] = strip.unscaled(v, run, i) * strip.scale(v);
        }
      }
    }
  });
}

// Fetches sums[kTokens][kPanelChannels] while the microkernel that will add to them runs.
template <int kTokens, class Sum>
JAXQ_INLINE void prefetch_sums(const Sum* sums) {
  JAXQ_UNROLL
  for (int i = 0; i < kTokens * kPanelChannels; i += 64 / sizeof(Sum))
    __builtin_prefetch(sums + i, 1);
}

// sums[kTokens][kPanelChannels] += x[kTokens][kRowStride] @ panel[:depth]
template <int kTokens>
JAXQ_NOINLINE void multiply_panel(const Panel& panel, int depth, const float* x, float* sums) {
  Floats chains[kTokens][kPanelVectors] = {};
  prefetch_sums<kTokens>(sums);
#pragma GCC unroll 4
  for (int k = 0; k < depth; ++k) {
    add_outer_product(x + k, kRowStride, panel[k], chains);
  }
  JAXQ_UNROLL
  for (int token = 0; token < kTokens; ++token) {
    JAXQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      float* sum = sums + (token * kPanelVectors + v) * kLanes;
      store(sum, load<Floats>(sum) + chains[token][v]);
    }
  }
}

template <class Encoding>
class PanelKernel {
  // Three quarters of the registers accumulate.
  static constexpr int kMaxTokens = kRegisters * 3 / 4 / kPanelVectors;

 public:
  using Input = float;
  using Sum = float;
  static constexpr int kChannels = kPanelChannels;

  // sums[tokens][kChannels] += x[tokens][kRowStride] @ region
  static void accumulate(const Region& region, const float* x, int tokens, float* sums) {
    alignas(64) Panel panel;
    decode_panel<Encoding>(region, panel);
    for_each_pass<kMaxTokens>(tokens, [&](int first, auto count) {
      multiply_panel<decltype(count)::value>(panel, region.depth(), x + first * kRowStride,
                                             sums + first * kChannels);
    });
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
