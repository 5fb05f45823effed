// The kernel for many tokens: a panel of weights is decoded into the L1 cache once, and all of
// the block's tokens then meet it in an ordinary float32 GEMM microkernel.
#pragma once

#include "cpu/strip.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kPanelVectors = 2 * kLanes < kTileN ? kTileN / kLanes : 2;

constexpr int kPanelChannels = kPanelVectors * kLanes;

// (level - zero) * group scale, by input and channel.
using Panel = Floats[kDepth][kPanelVectors];

template <class Unpacker>
JAXQ_NOINLINE void decode_panel(const Unpacker& unpacker, const Region& region,
                                Panel& __restrict panel) {
  const Groups<kPanelVectors> groups(region);
  using Order = typename Unpacker::Order;
  Strip<Unpacker, kPanelVectors> strip(unpacker, region);
  strip.for_each_slab([&](int first) {
    JAXQ_KEEP_LOOP
    for (int stretch = 0; stretch < strip.kSlabRuns; stretch += kStretchRuns) {
      const int input = first + Order::first_input(stretch), group = groups.of(input);
      // Copies stay in registers, whatever is stored to the panel.
      Floats scales[kPanelVectors], zeros[kPanelVectors];
      JAXQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[v] = groups.scales(group)[v];
        zeros[v] = Unpacker::kZeros ? groups.zeros(group)[v] : Floats{};
      }
      JAXQ_KEEP_LOOP
      for (int t = 0; t < kStretchRuns; ++t) {
        strip.prefetch(stretch + t);
        auto* rows = panel + input + Order::first_input(t);
        JAXQ_UNROLL
        for (int i = 0; i < Order::kRunK; ++i) {
          JAXQ_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            rows[Order::offset(i)][v] = strip.unscaled(v, stretch + t, i, zeros) * scales[v];
          }
        }
      }
    }
  });
}

// Fetches sums[kTokens][kPanelChannels] while the microkernel that will add to them runs.
template <int kTokens>
JAXQ_INLINE void prefetch_sums(const float* sums) {
  JAXQ_UNROLL
  for (int i = 0; i < kTokens * kPanelChannels; i += kCacheLine / sizeof(float)) {
    __builtin_prefetch(sums + i, 1);
  }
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

class PanelKernel {
  // Three quarters of the registers accumulate.
  static constexpr int kMaxTokens = kRegisters * 3 / 4 / kPanelVectors;

 public:
  static constexpr int kChannels = kPanelChannels;

  // sums[tokens][kChannels] += x[tokens][kRowStride] @ region
  template <class Unpacker>
  static void accumulate(const Unpacker& unpacker, const Region& region, const float* x, int tokens,
                         float* sums) {
    alignas(64) Panel panel;
    decode_panel(unpacker, region, panel);
    multiply(panel, region.depth(), x, tokens, sums);
  }

 private:
  JAXQ_NOINLINE static void multiply(const Panel& panel, int depth, const float* x, int tokens,
                                     float* sums) {
    for_each_pass<kMaxTokens>(tokens, [&](int first, auto count) {
      multiply_panel<decltype(count)::value>(panel, depth, x + first * kRowStride,
                                             sums + first * kChannels);
    });
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
