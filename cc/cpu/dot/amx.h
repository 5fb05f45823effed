// Multiplies a panel of codes on AMX, 16 tokens by 16 channels at a time.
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
  static constexpr int kTokenStep = 16;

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
    for_each_group(panel, x, tokens, [&](const Place& at, const Dots& dots) JAXQ_INLINED {
      JAXQ_KEEP_LOOP
      for (int i = 0; i < kTokenStep; ++i) {
        add_exactly(sums + at.sum(i), dots[i], x[at.token + i], panel.zeros(at.vector));
      }
    });
  }

 private:
  // Four tiles of dots take turns, and two each of inputs and of weights.
  static constexpr int kStages = 4, kFirstX = 4, kFirstW = 6;
  using Dots = typename Instruction::Dots[kTokenStep];

  // The groups come first, so that the totals of a tile stay in registers.
  struct Place {
    int token = 0, vector = 0, group = 0;

    JAXQ_INLINE int sum(int row) const { return (token + row) * kDotChannels + vector * kLanes; }

    JAXQ_INLINE void advance(int groups) {
      if (++group < groups) return;
      group = 0;
      if (++vector == kDotVectors) vector = 0, token += kTokenStep;
    }
  };

  template <bool kZeros>
  JAXQ_NOINLINE void multiply(const Panel& panel, const Row* x, int tokens, float* sums) const {
    const int last_group = (panel.depth - 1) / panel.group_depth;
    Floats totals[kTokenStep] = {};
    for_each_group(panel, x, tokens, [&](const Place& at, const Dots& dots) JAXQ_INLINED {
      const Floats scales = panel.groups.scales(at.group)[at.vector];
      const Floats zeros = kZeros ? panel.groups.zeros(at.group)[at.vector] : Floats{};
      const Row* rows = opaque(x + at.token);
      JAXQ_UNROLL
      for (int i = 0; i < kTokenStep; ++i) {
        add_scaled<kZeros>(totals[i], dots[i], rows[i], at.group, scales, zeros);
      }
      if (at.group < last_group) return;
      float* own = opaque(sums + at.sum(0));
      JAXQ_UNROLL
      for (int i = 0; i < kTokenStep; ++i, own += kDotChannels) {
        store(own, load<Floats>(own) + totals[i]);
        totals[i] = Floats{};
      }
    });
  }

  // Calls use(place, dots) for each group of each tile of the result.
  template <class Use>
  JAXQ_INLINE void for_each_group(const Panel& panel, const Row* x, int tokens, Use use) const {
    const int groups = ceil_div(panel.depth, panel.group_depth);
    const unsigned count = ceil_div(tokens, kTokenStep) * kDotVectors * groups;
    alignas(kCacheLine) Dots stored[kStages];
    Place multiplied, used;
    asm volatile("" : : "r"(&panel), "r"(x) : "memory");  // The tiles' loads read them.
    auto take_turn = [&](unsigned turn, auto stage) JAXQ_INLINED {
      constexpr int kNow = stage(), kBefore = (kNow + kStages - 1) % kStages;
      if (turn < count) multiply_group<kNow>(panel, x, multiplied), multiplied.advance(groups);
      if (turn - 1 < count) store_tile<kBefore>(stored[kBefore]);
      if (turn - 3 < count) use(used, stored[(kNow + 1) % kStages]), used.advance(groups);
    };
    for (unsigned turn = 0; turn < count + 3; turn += kStages) {
      take_turn(turn, std::integral_constant<int, 0>{});
      take_turn(turn + 1, std::integral_constant<int, 1>{});
      take_turn(turn + 2, std::integral_constant<int, 2>{});
      take_turn(turn + 3, std::integral_constant<int, 3>{});
    }
  }

  template <int kDots>
  JAXQ_INLINE void multiply_group(const Panel& panel, const Row* x, const Place& at) const {
    constexpr int kX = kFirstX + kDots % 2, kW = kFirstW + kDots % 2;
    clear_tile<kDots>();
    unsigned k = at.group * panel.group_depth;
    const unsigned end = min<unsigned>(k + panel.group_depth, panel.depth);
    do {
      load_tile<kX>(x[at.token].codes + k, sizeof(Row));
      load_tile<kW>(&panel.steps[k / Panel::kStepK][at.vector], sizeof panel.steps[0]);
      Instruction::template add<kDots, kX, kW>();
    } while ((k += tile_k_) < end);
  }

  const int tile_k_;
};

}  // namespace jaxq::cpu::JAXQ_ISA
