// The kernel for integer activations: a panel of codes is widened to int16 in the L1 cache, and
// the block's tokens meet it in multiply-adds of pairs.
//
// Sums of products are exact: in int32 within a panel, and in float64 from one panel to the next.
// Groups are scaled one by one in the order of K, so a token's bits never depend on its batch.
#pragma once

#include "cpu/inputs.h"
#include "cpu/panel.h"

namespace jaxq::cpu::JAXQ_ISA {

static_assert(int64_t{kDepth} * 32768 * 128 <= INT32_MAX, "a panel's sums must fit int32");

// A region's codes, for two neighbouring inputs in each lane.
struct CodePanel {
  template <class Unpacker>
  JAXQ_NOINLINE CodePanel(const Unpacker& unpacker, const Region& region)
      : groups(region), has_zeros(region.operands.weights.zeros) {
    using Order = typename Unpacker::Order;
    Strip<Unpacker, kPanelVectors> strip(unpacker, region);
    strip.for_each_slab([&](int first) {
      JAXQ_UNROLL
      for (int run = 0; run < strip.kSlabRuns; ++run) {
        strip.prefetch(run);
        auto* rows = pairs + first / 2 + Order::first_input(run) / 2;
        JAXQ_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          JAXQ_UNROLL
          for (int pair = 0; pair < Order::kPairs; ++pair) {
            rows[pair * kPairStep / 2][v] = strip.pair(v, run, pair);
          }
        }
      }
    });
  }

  JAXQ_INLINE const Floats* zeros(int group) const {
    static constexpr Floats kNone[kPanelVectors] = {};
    return has_zeros ? groups.zeros(group) : kNone;
  }

  const Groups<kPanelVectors> groups;
  const bool has_zeros;
  alignas(64) ShortPairs pairs[kDepth / 2][kPanelVectors];
};

// dots[kTokens] += x[kTokens][begin:end] @ panel[begin:end]
template <int kTokens>
JAXQ_INLINE void add_dots(const CodePanel& panel, const CodeRow* x, int begin, int end,
                          Ints (&dots)[kTokens][kPanelVectors]) {
#pragma GCC unroll 4
  for (int pair = begin / 2; pair < (end + 1) / 2; ++pair) {
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const auto codes = ShortPairs(load<int32_t>(x[token].codes + 2 * pair) + Ints{});
      JAXQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        dots[token][v] += dot_pairs(codes, panel.pairs[pair][v]);
      }
    }
  }
}

// Lets a plain loop, which the compiler vectorises, widen a row of the panel's channels to float64.
// GCC makes a mess of vectors that are wider than a register.
template <class Lane>
struct Lanes {
  template <class Vector>
  JAXQ_INLINE explicit Lanes(const Vector* row) {
    JAXQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) store(values + v * kLanes, row[v]);
  }

  JAXQ_INLINE double operator[](int channel) const { return values[channel]; }

  Lane values[kPanelChannels];
};

// sums[kTokens][kPanelChannels] += x[kTokens] @ (codes - zeros)
template <int kTokens>
JAXQ_NOINLINE void multiply_per_channel(const CodePanel& panel, int depth, const CodeRow* x,
                                        double* sums) {
  prefetch_sums<kTokens>(sums);
  Ints dots[kTokens][kPanelVectors] = {};
  add_dots(panel, x, 0, depth, dots);
  const Lanes<float> zeros(panel.zeros(0));
  JAXQ_UNROLL
  for (int token = 0; token < kTokens; ++token, sums += kPanelChannels) {
    const Lanes<int32_t> dot(dots[token]);
    const double code_sum = x[token].code_sums[0];
    for (int i = 0; i < kPanelChannels; ++i) sums[i] += dot[i] - zeros[i] * code_sum;
  }
}

// The same, with each group of `group_depth` inputs times its two scales.
template <int kTokens>
JAXQ_NOINLINE void multiply_by_groups(const CodePanel& panel, int depth, int group_depth,
                                      const CodeRow* x, double* sums) {
  prefetch_sums<kTokens>(sums);
  Floats totals[kTokens][kPanelVectors] = {};
  for (int begin = 0, group = 0; begin < depth; begin += group_depth, ++group) {
    Ints dots[kTokens][kPanelVectors] = {};
    add_dots(panel, x, begin, min(begin + group_depth, depth), dots);
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      JAXQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats dot =
            multiply_add(-panel.zeros(group)[v], broadcast(x[token].code_sums[group]),
                         __builtin_convertvector(dots[token][v], Floats));
        totals[token][v] = multiply_add(dot * panel.groups.scales(group)[v],
                                        broadcast(x[token].scales[group]), totals[token][v]);
      }
    }
  }
  for (int token = 0; token < kTokens; ++token, sums += kPanelChannels) {
    const Lanes<float> total(totals[token]);
    for (int i = 0; i < kPanelChannels; ++i) sums[i] += total[i];
  }
}

class IntegerKernel {
  // The other registers hold a row of the panel, a pair of activations and a product.
  static constexpr int kMaxTokens = min(8, (kRegisters - kPanelVectors - 2) / kPanelVectors);

 public:
  using Input = CodeRow;
  using Sum = double;
  static constexpr int kChannels = kPanelChannels;

  // sums[tokens][kChannels] += x[tokens] @ region
  template <class Unpacker>
  static void accumulate(const Unpacker& unpacker, const Region& region, const CodeRow* x,
                         int tokens, double* sums) {
    multiply(CodePanel(unpacker, region), region, x, tokens, sums);
  }

 private:
  JAXQ_NOINLINE static void multiply(const CodePanel& panel, const Region& region, const CodeRow* x,
                                     int tokens, double* sums) {
    const Weights& w = region.operands.weights;
    for_each_pass<kMaxTokens>(tokens, [&](int first, auto count) {
      constexpr int kTokens = decltype(count)::value;
      double* own = sums + first * kChannels;
      if (w.group_scales) {
        multiply_by_groups<kTokens>(panel, region.depth(), group_depth(w), x + first, own);
      } else {
        multiply_per_channel<kTokens>(panel, region.depth(), x + first, own);
      }
    });
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
