// The kernel for few tokens: codes are decoded as they stream in from memory, and used at once.
//
// Each output is one chain of additions per span, then one per region, in an order that is the
// same for any number of tokens. So a token's bits do not depend on its batch.
#pragma once

#include "cpu/strip.h"

namespace jaxq::cpu::JAXQ_ISA {

template <class Encoding>
class StreamingKernel {
  // One token needs four independent chains to hide the latency of a multiply-add.
  static constexpr int kVectors = 4;
  using Channels = Strip<Encoding, kVectors>;
  using Codes = typename Channels::Codes;
  using Totals = Floats[kVectors];

 public:
  using Input = float;
  using Sum = float;
  static constexpr int kChannels = Channels::kChannels;

  // sums[tokens][kChannels] += x[tokens][kRowStride] @ region
  static void accumulate(const Region& region, const float* x, int tokens, float* sums) {
    Totals totals[kMaxStreamingTokens];
    std::memset(totals, 0, tokens * sizeof(Totals));
    if (tokens <= kMaxFusedTokens) {
      with_constant<kMaxFusedTokens>(
          tokens, [&](auto count) { in_one_pass<decltype(count)::value>(region, x, totals); });
    } else {
      in_several_passes(region, x, tokens, totals);
    }
    for (int token = 0; token < tokens; ++token) {
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + token * kChannels + v * kLanes;
        store(sum, load<Floats>(sum) + totals[token][v]);
      }
    }
  }

 private:
  // The tokens whose chains fit the registers, without and with the decoder beside them.
  static constexpr int kMaxPassTokens = 6;
  static constexpr int kMaxFusedTokens = 5;

  // Stands in for a strip, with its current span decoded ahead.
  struct DecodedSpan {
    static constexpr unsigned kRuns = kMaxSpanK / Codes::kRunK;

    JAXQ_INLINE DecodedSpan(const Channels& strip, Span span) : strip(strip) {
      for (int run = span.first_run; run < span.end_run; ++run) {
        strip.prefetch(run);
        JAXQ_UNROLL
        for (int i = 0; i < Codes::kRunK; ++i) {
          JAXQ_UNROLL
          for (int v = 0; v < kVectors; ++v) values[run % kRuns][i][v] = strip.unscaled(v, run, i);
        }
      }
    }

    JAXQ_INLINE Floats unscaled(int vector, int run, int i) const {
      return values[run % kRuns][i][vector];
    }
    JAXQ_INLINE Floats scale(int vector) const { return strip.scale(vector); }
    template <int>
    JAXQ_INLINE void prefetch(int, int) const {}

    const Channels& strip;
    Floats values[kRuns][Codes::kRunK][kVectors];
  };

  template <int kTokens>
  JAXQ_NOINLINE static void in_one_pass(const Region& region, const float* x, Totals* totals) {
    Channels strip(region);
    strip.for_each_span([&](Span span) { add_span<kTokens>(strip, span, x, totals); });
  }

  static void in_several_passes(const Region& region, const float* x, int tokens, Totals* totals) {
    Channels strip(region);
    strip.for_each_span([&](Span span) {
      const DecodedSpan decoded(strip, span);
      for_each_pass<kMaxPassTokens>(tokens, [&](int first, auto count) {
        add_span<decltype(count)::value>(decoded, span, x + first * kRowStride, totals + first);
      });
    });
  }

  // totals[kTokens] += scale * (x[kTokens] @ the span's unscaled weights)
  template <int kTokens, class Source>
  JAXQ_INLINE static void add_span(const Source& source, Span span, const float* x,
                                   Totals* totals) {
    constexpr int kAtOnce = (kTokens + 2) * kVectors <= kRegisters ? kVectors : kVectors / 2;
    for (int first = 0; first < kVectors; first += kAtOnce) {
      Floats chains[kTokens][kAtOnce] = {};
      for (int run = span.first_run; run < span.end_run; ++run) {
        source.template prefetch<kAtOnce>(run, first);
        const float* run_x = opaque(x + span.tile_offset + Codes::first_input(run));
        JAXQ_UNROLL
        for (int i = 0; i < Codes::kRunK; ++i) {
          Floats weights[kAtOnce];
          JAXQ_UNROLL
          for (int v = 0; v < kAtOnce; ++v) weights[v] = source.unscaled(first + v, run, i);
          add_outer_product(run_x + Codes::input_offset(i), kRowStride, weights, chains);
        }
      }
      JAXQ_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        JAXQ_UNROLL
        for (int v = 0; v < kAtOnce; ++v) {
          Floats& total = totals[token][first + v];
          total = multiply_add(chains[token][v], source.scale(first + v), total);
        }
      }
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
