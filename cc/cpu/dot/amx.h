// Multiplies a panel of codes on AMX, 13 tokens by two vectors of channels at a time.
//
// Each group's sums must leave their tile to be scaled. So the work is a pipeline: while one group
// is multiplied, the one before it is stored, and the vector units scale an earlier one.
#pragma once

#include "cpu/dot/panel.h"

namespace jaxq::cpu::JAXQ_ISA {

// Tiles are numbered at compile time. The intrinsics for them are macros that need literals.
template <int kTile>
JAXQ_INLINE void load_tile(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile));
}

template <int kTile, class Rows>
JAXQ_INLINE void store_tile(Rows& rows) {
  asm volatile("tilestored %%tmm%c3, (%1,%2)"
               : "=m"(rows)
               : "r"(&rows), "r"(int64_t{kCacheLine}), "i"(kTile));
}

template <int kTile>
JAXQ_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

struct ByteTiles : InstructionOn<int8_t> {
  static constexpr const char* kName = "tdpbssd";

  template <int kDots, int kX, int kW>
  JAXQ_INLINE static void add() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kDots), "i"(kX), "i"(kW));
  }
};

struct Bfloat16Tiles : InstructionOn<Bfloat16, Floats> {
  static constexpr const char* kName = "tdpbf16ps";

  template <int kDots, int kX, int kW>
  JAXQ_INLINE static void add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kDots), "i"(kX), "i"(kW));
  }
};

template <class ItsInstruction>
class AmxKernel {
 public:
  using Instruction = ItsInstruction;
  using Panel = CodePanel<Instruction>;
  using Row = typename Panel::Row;
  static constexpr int kTokenStep = 13;  // A tile could take 16, but the totals must fit registers.

  // A product takes a group, or as much of one as fits a tile.
  explicit AmxKernel(const Weights& w) : tile_k_(min(group_depth(w), 16 * Panel::kStepK)) {
    struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    const int steps = tile_k_ / Panel::kStepK;
    for (int tile = 0; tile < kFirstW + 2; ++tile) {
      shapes.row_bytes[tile] = tile >= kFirstX && tile < kFirstW ? 4 * steps : kCacheLine;
      shapes.rows[tile] = tile >= kFirstW ? steps : kTokenStep;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }

  // Otherwise the system would save the tiles at each switch of threads.
  ~AmxKernel() { asm volatile("tilerelease"); }

  // sums[tokens][kDotChannels] += x[tokens] @ panel
  void accumulate(const Panel& panel, const Row* x, int tokens, float* sums) const {
    if (Panel::kIsInteger && panel.has_zeros) return multiply<true>(panel, x, tokens, sums);
    multiply<false>(panel, x, tokens, sums);
  }

  JAXQ_NOINLINE void accumulate(const Panel& panel, const Row* x, int tokens, double* sums) const {
    for_each_group(panel, x, tokens, sums,
                   [&](const auto& at, int side, const Dots& dots) JAXQ_INLINED {
                     JAXQ_KEEP_LOOP
                     for (int i = 0; i < kTokenStep; ++i) {
                       add_exactly(at.sums + i * kDotChannels + side * kLanes, dots[i], at.x[i],
                                   panel.zeros(at.vector + side));
                     }
                   });
  }

 private:
  // Two pairs of tiles take turns at the dots, and two tiles at the inputs. A pair has the weights.
  static constexpr int kFirstX = 4, kFirstW = 6;
  using Dots = typename Instruction::Dots[kTokenStep];

  // The groups come first, so that their totals stay in registers.
  template <class Sum>
  struct Place {
    const Row* x;
    Sum* sums;
    int vector = 0, group = 0;

    JAXQ_INLINE void advance(int groups) {
      if (__builtin_expect(++group < groups, 1)) return;
      group = 0, vector += 2, sums += 2 * kLanes;
      if (vector < kDotVectors) return;
      vector = 0, x += kTokenStep, sums += (kTokenStep - 1) * kDotChannels;
    }
  };

  template <bool kZeros>
  JAXQ_NOINLINE void multiply(const Panel& panel, const Row* x, int tokens, float* sums) const {
    const int last_group = (panel.depth - 1) / panel.group_depth;
    Floats totals[2][kTokenStep] = {};
    for_each_group(
        panel, x, tokens, sums, [&](const auto& at, auto side, const Dots& dots) JAXQ_INLINED {
          const auto scaler = panel.template scaler<kZeros>(at.group, at.vector + side);
          const Row* rows = opaque(at.x);
          JAXQ_UNROLL
          for (int i = 0; i < kTokenStep; ++i) {
            // Beside AMX, one port converts and multiplies, but two add integers.
            scaler.add(totals[side][i], Panel::kIsInteger ? dots[i] + kDotBiasBits : dots[i],
                       rows[i], at.group);
          }
          if (__builtin_expect(at.group < last_group, 1)) return;
          float* own = opaque(at.sums + side * kLanes);
          JAXQ_UNROLL
          for (int i = 0; i < kTokenStep; ++i, own += kDotChannels) {
            store(own, load<Floats>(own) + totals[side][i]);
            totals[side][i] = Floats{};
          }
        });
  }

  // Calls use(place, side, dots) for each group, and each of the two vectors that a place has.
  template <class Sum, class Use>
  JAXQ_INLINE void for_each_group(const Panel& panel, const Row* x, int tokens, Sum* sums,
                                  Use use) const {
    const int groups = ceil_div(panel.depth, panel.group_depth);
    const unsigned count = ceil_div(tokens, kTokenStep) * (kDotVectors / 2) * groups;
    alignas(kCacheLine) Dots stored[2][2];
    Place<Sum> multiplied{x, sums}, used = multiplied;
    asm volatile("" : : "r"(&panel), "r"(x) : "memory");  // The tiles' loads read them.
    auto take_turn = [&](unsigned turn, auto parity) JAXQ_INLINED {
      constexpr int kNow = parity(), kBefore = 1 - kNow;
      if (turn < count) multiply_group<kNow>(panel, multiplied), multiplied.advance(groups);
      if (turn - 1 < count) store_tile<2 * kBefore>(stored[kBefore][0]);
      if (turn - 2 < count) use(used, std::integral_constant<int, 0>{}, stored[kNow][0]);
      if (turn - 1 < count) store_tile<2 * kBefore + 1>(stored[kBefore][1]);
      if (turn - 2 < count) {
        use(used, std::integral_constant<int, 1>{}, stored[kNow][1]);
        used.advance(groups);
      }
    };
    for (unsigned turn = 0; turn < count + 2; turn += 2) {
      take_turn(turn, std::integral_constant<int, 0>{});
      take_turn(turn + 1, std::integral_constant<int, 1>{});
    }
  }

  template <int kParity, class Sum>
  JAXQ_INLINE void multiply_group(const Panel& panel, const Place<Sum>& at) const {
    constexpr int kDots = 2 * kParity, kX = kFirstX + kParity;
    clear_tile<kDots>(), clear_tile<kDots + 1>();
    unsigned k = at.group * panel.group_depth;
    const unsigned end = min<unsigned>(k + panel.group_depth, panel.depth);
    do {
      const Words* weights = &panel.steps[k / Panel::kStepK][at.vector];
      load_tile<kX>(at.x->codes + k, sizeof(Row));
      load_tile<kFirstW>(weights, sizeof panel.steps[0]);
      Instruction::template add<kDots, kX, kFirstW>();
      load_tile<kFirstW + 1>(weights + 1, sizeof panel.steps[0]);
      Instruction::template add<kDots + 1, kX, kFirstW + 1>();
    } while ((k += tile_k_) < end);
  }

  const int tile_k_;
};

}  // namespace jaxq::cpu::JAXQ_ISA
