// The kernel for many tokens: a panel of weights is decoded into the L1 cache once, and all of
// the block's tokens then meet it in an ordinary float32 GEMM microkernel.
#pragma once

#include "cpu/strip.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kPanelVectors = 2 * kLanes < kTileN ? kTileN / kLanes : 2;

// (code - zero) * group scale, by input and channel.
using Panel = Floats[kPanelDepth][kPanelVectors];

template <class Encoding>
void decode_panel(const Region& region, Panel& panel) {
  using Codes = TileCodes<typename Encoding::Format>;
  static_assert(kPanelDepth % Encoding::Format::kTileK == 0, "a panel holds whole tiles");
  Strip<Encoding, kPanelVectors> strip(region);
  strip.for_each_span([&](int tile_k, int first_run, int end_run) {
    for (int run = first_run; run < end_run; ++run) {
      auto* rows = panel + (tile_k - region.begin) + Codes::first_input(run);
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

// sums[kTokens][the panel's channels] += x[kTokens][row_stride(kPanelDepth)] @ panel[:depth]
template <int kTokens>
__attribute__((noinline)) void multiply_panel(const Panel& panel, int depth, const float* x,
                                              float* sums) {
  Floats chains[kTokens][kPanelVectors] = {};
  _Pragma("GCC unroll 4") for (int k = 0; k < depth; ++k) {
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const Floats input = broadcast(x[token * row_stride(kPanelDepth) + k]);
      JAXQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        chains[token][v] = multiply_add(input, panel[k][v], chains[token][v]);
      }
    }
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
  static constexpr int kDepth = kPanelDepth;
  static constexpr int kChannels = kPanelVectors * kLanes;

  // sums[tokens][kChannels] += x[tokens][row_stride(kDepth)] @ region
  static void accumulate(const Region& region, const float* x, int tokens, float* sums) {
    alignas(64) Panel panel;
    decode_panel<Encoding>(region, panel);
    for_each_pass<kMaxTokens>(tokens, [&](int first, auto count) {
      multiply_panel<decltype(count)::value>(panel, region.end - region.begin,
                                             x + first * row_stride(kDepth),
                                             sums + first * kChannels);
    });
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
