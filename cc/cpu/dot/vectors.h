// Multiplies a panel of codes by a few tokens at a time, with their sums in vector registers.
#pragma once

#include "cpu/dot/panel.h"

namespace jaxq::cpu::JAXQ_ISA {

template <class ItsInstruction>
class VectorKernel {
 public:
  using Instruction = ItsInstruction;
  using Panel = CodePanel<Instruction>;
  using Row = typename Panel::Row;
  static constexpr int kTokenStep = 1;

  explicit VectorKernel(const Weights&) {}

  // sums[tokens][kDotChannels] += x[tokens] @ panel
  template <class Sum>
  JAXQ_NOINLINE static void accumulate(const Panel& panel, const Row* x, int tokens, Sum* sums) {
    for_each_pass<Instruction::kPassTokens>(tokens, [&](int first, auto count) {
      multiply<decltype(count)::value>(panel, x + first, sums + first * kDotChannels);
    });
  }

 private:
  static constexpr bool kStartsEarly = Panel::kStepK == 4 && !Instruction::kTakesTwoTokens;

  template <int kTokens>
  using Dots = typename Instruction::Dots[kTokens][kDotVectors];

  template <int kTokens>
  JAXQ_NOINLINE static void multiply(const Panel& panel, const Row* x, double* sums) {
    Dots<kTokens> dots;
    dots_of_group(panel, x, 0, dots);
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      JAXQ_UNROLL
      for (int v = 0; v < kDotVectors; ++v, sums += kLanes) {
        add_exactly(sums, dots[token][v], x[token].groups[0], panel.zeros(v));
      }
    }
  }

  template <int kTokens>
  JAXQ_NOINLINE static void multiply(const Panel& panel, const Row* x, float* sums) {
    Floats totals[kTokens * kDotVectors];
    JAXQ_UNROLL
    for (int i = 0; i < kTokens * kDotVectors; ++i) {
      totals[i] = Floats{};
      if (i * sizeof(Floats) % kCacheLine == 0) __builtin_prefetch(sums + i * kLanes, 1);
    }
    for (int group = 0; group * panel.group_depth < panel.depth; ++group) {
      Dots<kTokens> dots;
      dots_of_group(panel, x, group, dots);
      // With more tokens, copies of the totals would take the registers of the dots.
      Floats* kept = kTokens > kRegisters / 16 ? opaque(totals) : totals;
      if (Panel::kIsInteger && panel.has_zeros) {
        add_group<true>(panel, x, group, dots, kept);
      } else {
        add_group<false>(panel, x, group, dots, kept);
      }
    }
    JAXQ_UNROLL
    for (int i = 0; i < kTokens * kDotVectors; ++i) {
      store(sums + i * kLanes, load<Floats>(sums + i * kLanes) + totals[i]);
    }
  }

  template <bool kZeros, int kTokens>
  JAXQ_INLINE static void add_group(const Panel& panel, const Row* x, int group,
                                    const Dots<kTokens>& dots, Floats* totals) {
    JAXQ_UNROLL
    for (int v = 0; v < kDotVectors; ++v) {
      const auto scaler = panel.template scaler<kZeros>(group, v);
      JAXQ_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        scaler.add(totals[token * kDotVectors + v], dots[token][v], x[token].groups[group]);
      }
    }
  }

  template <int kTokens>
  JAXQ_INLINE static void dots_of_group(const Panel& panel, const Row* x, int group,
                                        Dots<kTokens>& dots) {
    const unsigned first = group * panel.group_depth;
    const unsigned last = min<unsigned>(first + panel.group_depth, panel.depth);
    const int begin = first / Panel::kStepK;
    const int end = ceil_div(last, kStretchK) * (kStretchK / Panel::kStepK);
    each_dot<kTokens>([&](int token, int v) JAXQ_INLINED {
      dots[token][v] = typename Instruction::Dots{};
      if constexpr (kStartsEarly) dots[token][v] += x[token].groups[group].start;
    });
    if constexpr (Instruction::kSumsInShorts) {
      const int most = steps_in_shorts(panel.offset) & ~1;
      for (int step = begin; step < end; step += most) {
        Dots<kTokens> shorts = {};
        add_steps(panel, x, step, min(step + most, end), shorts);
        each_dot<kTokens>([&](int token, int v) JAXQ_INLINED {
          dots[token][v] += Instruction::widen(shorts[token][v]);
        });
      }
    } else if constexpr (Instruction::kTakesTwoTokens) {
      add_steps_by_twos(panel, x, begin, end, dots);
      each_dot<kTokens>([&](int token, int v)
                            JAXQ_INLINED { dots[token][v] += x[token].groups[group].start; });
    } else {
      add_steps(panel, x, begin, end, dots);
    }
  }

  // There is an even number of steps, and at least two.
  template <int kTokens>
  JAXQ_INLINE static void add_steps(const Panel& panel, const Row* x, int begin, int end,
                                    Dots<kTokens>& dots) {
    const Words* w = panel.steps[begin];
    const auto* codes = reinterpret_cast<const char*>(x->codes) + 4 * begin;
    JAXQ_KEEP_LOOP
    do {
      JAXQ_UNROLL
      for (int step = 0; step < 2; ++step, w += kDotVectors, codes += 4) {
        each_dot<kTokens>([&](int token, int v) JAXQ_INLINED {
          const Words inputs = load<uint32_t>(codes + token * sizeof(Row)) + Words{};
          Instruction::add(dots[token][v], w[v], inputs);
        });
      }
    } while (w != panel.steps[0] + end * kDotVectors);
  }

  // Two steps of two channels fill a vector. Its sums are [token][channel], and are sorted at the
  // end.
  template <int kTokens>
  JAXQ_INLINE static void add_steps_by_twos(const Panel& panel, const Row* x, int begin, int end,
                                            Dots<kTokens>& dots) {
    constexpr int kPaired = kTokens / 2 * 2;
    for (int step = begin; step < end; step += 2) {
      JAXQ_UNROLL
      for (int v = 0; v < kDotVectors; ++v) {
        const Words first = panel.steps[step][v], second = panel.steps[step + 1][v];
        const Zipped<Words> by_channel(first, second);
        JAXQ_UNROLL
        for (int token = 0; token < kPaired; token += 2) {
          const WordPairs inputs{load<uint64_t>(x[token].codes + 4 * step),
                                 load<uint64_t>(x[token + 1].codes + 4 * step)};
          Instruction::add_two(dots[token][v], by_channel.halves[0], Words(inputs));
          Instruction::add_two(dots[token + 1][v], by_channel.halves[1], Words(inputs));
        }
        if constexpr (kPaired < kTokens) {
          const auto* codes = x[kPaired].codes + 4 * step;
          Instruction::add(dots[kPaired][v], first, load<uint32_t>(codes) + Words{});
          Instruction::add(dots[kPaired][v], second, load<uint32_t>(codes + 4) + Words{});
        }
      }
    }
    each_dot<kPaired / 2>([&](int pair, int v) JAXQ_INLINED {
      const Zipped<WordPairs> sorted{WordPairs(dots[2 * pair][v]),
                                     WordPairs(dots[2 * pair + 1][v])};
      dots[2 * pair][v] = Ints(sorted.halves[0]), dots[2 * pair + 1][v] = Ints(sorted.halves[1]);
    });
  }

  template <int kTokens, class Body>
  JAXQ_INLINE static void each_dot(Body body) {
    JAXQ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      JAXQ_UNROLL
      for (int v = 0; v < kDotVectors; ++v) body(token, v);
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
