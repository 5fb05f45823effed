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
  using Input = float;
  using Sum = float;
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
      Strip<Unpacker, kVectors> strip(unpacker, region, groups);
      strip.for_each_slab([&](int first) {
        in_several_passes(DecodedSlab(strip, first), groups, first, x, tokens, totals);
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

  // Stands in for a strip of any format, with its current slab decoded ahead.
  struct DecodedSlab {
    using Values = Floats[kQuads][4][kVectors];

    struct Run {
      JAXQ_INLINE Floats unscaled(int vector, int t, int i) const { return values[t][i][vector]; }
      template <int>
      JAXQ_INLINE void prefetch(int, int) const {}

      const Values& values;
    };

    template <class Source>
    JAXQ_INLINE DecodedSlab(const Source& strip, int first) {
      JAXQ_KEEP_LOOP
      for (int index = 0; index < kSlabRuns; ++index) {
        const auto run = strip.run(first + index * kRunK);
        JAXQ_KEEP_LOOP
        for (int t = 0; t < kQuads; ++t) {
          run.prefetch(t);
          JAXQ_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Floats quad[4];
            JAXQ_UNROLL
            for (int i = 0; i < 4; ++i) quad[i] = run.unscaled(v, t, i);
            JAXQ_UNROLL
            for (int i = 0; i < 4; ++i) runs[index][t][i][v] = quad[i];
          }
        }
      }
    }

    JAXQ_INLINE Run run(unsigned input) const { return {runs[input % kSlabK / kRunK]}; }

    Values runs[kSlabRuns];
  };

  template <int kTokens, class Unpacker>
  JAXQ_NOINLINE static void in_one_pass(const Unpacker& unpacker, const Region& region,
                                        const Scales& groups, const float* x, Totals* totals) {
    Strip<Unpacker, kVectors> strip(unpacker, region, groups);
    strip.for_each_slab([&](int first) { add_slab<kTokens>(strip, groups, first, x, totals); });
  }

  JAXQ_NOINLINE static void in_several_passes(const DecodedSlab& slab, const Scales& groups,
                                              int first, const float* x, int tokens,
                                              Totals* totals) {
    for_each_pass<kMaxPassTokens>(tokens, [&](int token, auto count) {
      add_slab<decltype(count)::value>(slab, groups, first, x + token * kRowStride, totals + token);
    });
  }

  // totals[kTokens] += x[kTokens] @ the slab that starts at input `first`
  template <int kTokens, class Source>
  JAXQ_INLINE static void add_slab(const Source& source, const Scales& groups, int first,
                                   const float* x, Totals* totals) {
    constexpr int kAtOnce = (kTokens + 2) * kVectors <= kRegisters ? kVectors : kVectors / 2;
    const int group_depth = groups.depth(kSlabK);
    JAXQ_KEEP_LOOP
    for (int vector = 0; vector < kVectors; vector += kAtOnce) {
      for (int begin = first; begin < first + kSlabK; begin += group_depth) {
        Floats chains[kTokens][kAtOnce] = {};
        for (int input = begin; input < begin + group_depth; input += kRunK) {
          add_run(source.run(input), vector, x + input, chains);
        }
        const Floats* scales = groups.scales(groups.of(begin)) + vector;
        JAXQ_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          JAXQ_UNROLL
          for (int v = 0; v < kAtOnce; ++v) {
            Floats& total = totals[token][vector + v];
            total = multiply_add(chains[token][v], scales[v], total);
          }
        }
      }
    }
  }

  template <int kTokens, int kAtOnce, class Run>
  JAXQ_INLINE static void add_run(const Run& run, int first_vector, const float* x,
                                  Floats (&chains)[kTokens][kAtOnce]) {
    JAXQ_KEEP_LOOP
    for (int t = 0; t < kQuads; ++t) {
      run.template prefetch<kAtOnce>(t, first_vector);
      const float* quad_x = opaque(x + input_of(t, 0));
      JAXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        Floats weights[kAtOnce];
        JAXQ_UNROLL
        for (int v = 0; v < kAtOnce; ++v) weights[v] = run.unscaled(first_vector + v, t, i);
        add_outer_product(quad_x + input_of(0, i), kRowStride, weights, chains);
      }
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
