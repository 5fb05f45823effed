// The kernel for few tokens: codes are decoded in registers and used at once.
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
  static constexpr int kMaxTokens = 6;
  using Columns = Strip<Encoding, kVectors>;
  using Codes = typename Columns::Codes;

 public:
  static constexpr int kDepth = kStreamingDepth;
  static constexpr int kChannels = Columns::kChannels;

  // sums[tokens][kChannels] += x[tokens][row_stride(kDepth)] @ region
  static void accumulate(const Region& region, const float* x, int tokens, float* sums) {
    for_each_pass<kMaxTokens>(tokens, [&](int first, auto count) {
      pass<decltype(count)::value>(region, x + first * row_stride(kDepth),
                                   sums + first * kChannels);
    });
  }

 private:
  template <int kTokens>
  __attribute__((noinline)) static void pass(const Region& region, const float* x, float* sums) {
    constexpr int kAtOnce = (kTokens + 2) * kVectors <= kRegisters ? kVectors : kVectors / 2;
    Floats totals[kTokens][kVectors] = {};
    Columns strip(region);
    strip.for_each_span([&](int tile_k, int first_run, int end_run) {
      for (int vector = 0; vector < kVectors; vector += kAtOnce) {
        add_span<kTokens, kAtOnce>(strip, vector, first_run, end_run, x + (tile_k - region.begin),
                                   totals);
      }
    });
    for (int token = 0; token < kTokens; ++token) {
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + token * kChannels + v * kLanes;
        store(sum, load<Floats>(sum) + totals[token][v]);
      }
    }
  }

  template <int kTokens, int kAtOnce>
  JAXQ_INLINE static void add_span(const Columns& strip, int first_vector, int first_run,
                                   int end_run, const float* tile_x,
                                   Floats (&totals)[kTokens][kVectors]) {
    Floats chains[kTokens][kAtOnce] = {};
    for (int run = first_run; run < end_run; ++run) {
      const float* x = tile_x + Codes::first_input(run);
      JAXQ_UNROLL
      for (int i = 0; i < Codes::kRunK; ++i) {
        Floats weights[kAtOnce];
        JAXQ_UNROLL
        for (int v = 0; v < kAtOnce; ++v) weights[v] = strip.unscaled(first_vector + v, run, i);
        JAXQ_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          const Floats input = broadcast(x[token * row_stride(kDepth) + Codes::input_offset(i)]);
          JAXQ_UNROLL
          for (int v = 0; v < kAtOnce; ++v) {
            chains[token][v] = multiply_add(input, weights[v], chains[token][v]);
          }
        }
      }
    }
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      JAXQ_UNROLL
      for (int v = 0; v < kAtOnce; ++v) {
        Floats& total = totals[token][first_vector + v];
        total = multiply_add(chains[token][v], strip.scale(first_vector + v), total);
      }
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
