// The kernel for few tokens: codes are decoded as they stream in from memory, and used at once.
//
// Each output is one chain of additions for each group of a slab, then one for each region, in an
// order that is the same for any number of tokens. So a token's bits do not depend on its batch.
#pragma once

#include "cpu/strip.h"

namespace jaxq::cpu::JAXQ_ISA {

class StreamingKernel {
  // One token needs four independent chains to hide the latency of a multiply-add.
  static constexpr int kVectors = 4;
  using Scales = Groups<kVectors>;
  using Totals = Floats[kVectors];

 public:
  static constexpr int kChannels = Scales::kChannels;

  // sums[tokens][kChannels] += x[tokens][kRowStride] @ region
  template <class Unpacker>
  static void accumulate(const Unpacker& unpacker, const Region& region, const float* x, int tokens,
                         float* sums) {
    const Scales groups(region);
    Totals totals[kMaxStreamingTokens];
    std::memset(totals, 0, tokens * sizeof(Totals));
    if (tokens <= kMaxFusedTokens) {
      with_constant<kMaxFusedTokens>(tokens, [&](auto count) {
        in_one_pass<decltype(count)::value>(unpacker, region, groups, x, totals);
      });
    } else {
      Strip<Unpacker, kVectors> strip(unpacker, region);
      strip.for_each_slab([&](int first) {
        const DecodedSlab<typename Unpacker::Order> slab(strip, groups, first);
        in_several_passes(slab, groups, first, x, tokens, totals);
      });
    }
    for (int token = 0; token < tokens; ++token) {
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + token * kChannels + v * kLanes;
        store(sum, load<Floats>(sum) + totals[token][v]);
      }
    }
  }

 private:
  // The tokens whose chains fit the registers, without and with the unpacker beside them.
  static constexpr int kMaxPassTokens = 6;
  static constexpr int kMaxFusedTokens = 5;

  // Stands in for a strip, with its current slab decoded ahead.
  template <class ItsOrder>
  struct DecodedSlab {
    using Order = ItsOrder;
    static constexpr bool kDecodesWholeRuns = false;

    template <class Source>
    JAXQ_INLINE DecodedSlab(const Source& strip, const Scales& groups, int first) {
      JAXQ_KEEP_LOOP
      for (int run = 0; run < strip.kSlabRuns; ++run) {
        strip.prefetch(run);
        const Floats* zeros = groups.zeros(groups.of(first + run * Order::kRunK));
        JAXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Floats weights[Order::kRunK];
          JAXQ_UNROLL
          for (int i = 0; i < Order::kRunK; ++i) weights[i] = strip.unscaled(v, run, i, zeros);
          JAXQ_UNROLL
          for (int i = 0; i < Order::kRunK; ++i) values[run][i][v] = weights[i];
        }
      }
    }

    JAXQ_INLINE Floats unscaled(int vector, int run, int i, const Floats*) const {
      return values[run][i][vector];
    }

    template <int>
    JAXQ_INLINE void prefetch(int, int) const {}

    Floats values[kSlabK / Order::kRunK][Order::kRunK][kVectors];
  };

  template <int kTokens, class Unpacker>
  JAXQ_NOINLINE static void in_one_pass(const Unpacker& unpacker, const Region& region,
                                        const Scales& groups, const float* x, Totals* totals) {
    Strip<Unpacker, kVectors> strip(unpacker, region);
    strip.for_each_slab([&](int first) { add_slab<kTokens>(strip, groups, first, x, totals); });
  }

  template <class Slab>
  JAXQ_NOINLINE static void in_several_passes(const Slab& slab, const Scales& groups, int first,
                                              const float* x, int tokens, Totals* totals) {
    for_each_pass<kMaxPassTokens>(tokens, [&](int token, auto count) {
      add_slab<decltype(count)::value>(slab, groups, first, x + token * kRowStride, totals + token);
    });
  }

  // totals[kTokens] += x[kTokens] @ the slab that starts at input `first`
  template <int kTokens, class Source>
  JAXQ_INLINE static void add_slab(const Source& source, const Scales& groups, int first,
                                   const float* x, Totals* totals) {
    // As many vectors as have room for their chains, and for their weights and constants.
    constexpr int kAtOnce = (kTokens + 2) * kVectors <= kRegisters ? kVectors : kVectors / 2;
    constexpr int kRunK = Source::Order::kRunK;
    const int group_runs = max(groups.depth_in_slab() / kRunK, kStretchRuns);
    JAXQ_KEEP_LOOP
    for (int begin = 0; begin < kSlabK / kRunK; begin += group_runs) {
      const int group = groups.of(first + begin * kRunK);
      JAXQ_UNROLL
      for (int vector = 0; vector < kVectors; vector += kAtOnce) {
        Floats chains[kTokens][kAtOnce] = {};
        JAXQ_KEEP_LOOP
        for (int run = begin; run < begin + group_runs; ++run) {
          add_run(source, run, vector, groups.zeros(group), x + first, chains);
        }
        const Floats* scales = groups.scales(group) + vector;
        Totals* in_memory = opaque(totals);  // Or copies of them would take registers.
        JAXQ_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          JAXQ_UNROLL
          for (int v = 0; v < kAtOnce; ++v) {
            Floats& total = in_memory[token][vector + v];
            total = multiply_add(chains[token][v], scales[v], total);
          }
        }
      }
    }
  }

  // chains[kTokens] += x[kTokens] @ the unscaled weights of a run. x starts with the slab.
  template <int kTokens, int kAtOnce, class Source>
  JAXQ_INLINE static void add_run(const Source& source, int run, int first_vector,
                                  const Floats* zeros, const float* x,
                                  Floats (&chains)[kTokens][kAtOnce]) {
    using Order = typename Source::Order;
    source.template prefetch<kAtOnce>(run, first_vector);
    // If a run is decoded as a whole, the registers have room for only one vector's at a time.
    constexpr int kTogether = Source::kDecodesWholeRuns ? 1 : kAtOnce;
    JAXQ_UNROLL
    for (int first = 0; first < kAtOnce; first += kTogether) {
      const float* run_x = opaque(x + Order::first_input(run));
      JAXQ_UNROLL
      for (int i = 0; i < Order::kRunK; ++i) {
        Floats weights[kTogether];
        JAXQ_UNROLL
        for (int v = 0; v < kTogether; ++v) {
          weights[v] = source.unscaled(first_vector + first + v, run, i, zeros);
        }
        add_outer_product(run_x + Order::offset(i), kRowStride, weights, chains, first);
      }
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
