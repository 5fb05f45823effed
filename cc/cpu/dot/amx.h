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
    Stored stored;
    Pipeline pipeline(panel, x, tokens, tile_k_, stored);
    for (int token = 0; token < tokens; token += kTokenStep) {
      for (int vector = 0; vector < kDotVectors; vector += 2) {
        pipeline.next([&](int side, const Dots& dots) JAXQ_INLINED {
          JAXQ_KEEP_LOOP
          for (int i = 0; i < kTokenStep; ++i) {
            double* own = sums + (token + i) * kDotChannels + (vector + side) * kLanes;
            add_exactly(own, dots[i], x[token + i].groups[0], panel.zeros(vector + side));
          }
        });
      }
    }
  }

 private:
  // Two pairs of tiles take turns at the dots, and two tiles at the inputs. A pair has the weights.
  static constexpr int kFirstX = 4, kFirstW = 6;
  using Dots = typename Instruction::Dots[kTokenStep];
  using Stored = Dots[2][2];  // [pair of tiles][side]

  // Gives the dots group by group, for each pair of vectors, for each kTokenStep tokens.
  class Pipeline {
   public:
    JAXQ_INLINE Pipeline(const Panel& panel, const Row* x, int tokens, int tile_k, Stored& stored)
        : panel_(panel),
          x_(x),
          last_x_(x + (tokens - 1) / kTokenStep * kTokenStep),
          weights_(panel.steps[0]),
          tile_k_(tile_k),
          depth_(panel.depth),
          group_mask_(panel.group_depth - 1),
          stored_(stored) {
      asm volatile("" : : "r"(&panel), "r"(x) : "memory");  // The tiles' loads read them.
      multiply<0>(), multiply<1>();
      store_tile<0>(stored_[0][0]), store_tile<1>(stored_[0][1]);
    }

    // Calls use(side, dots) for each of the two vectors.
    template <class Use>
    JAXQ_INLINE void next(Use use) {
      (is_odd_ = !is_odd_) ? take_turn<0>(use) : take_turn<1>(use);
    }

   private:
    template <int kNow, class Use>
    JAXQ_INLINE void take_turn(Use use) {
      constexpr int kNext = 1 - kNow;
      multiply<kNow>();
      store_tile<2 * kNext>(stored_[kNext][0]);
      use(std::integral_constant<int, 0>{}, stored_[kNow][0]);
      store_tile<2 * kNext + 1>(stored_[kNext][1]);
      use(std::integral_constant<int, 1>{}, stored_[kNow][1]);
    }

    // Two groups ahead. Past the end it takes the last tokens again.
    template <int kParity>
    JAXQ_INLINE void multiply() {
      constexpr int kDots = 2 * kParity, kX = kFirstX + kParity;
      clear_tile<kDots>(), clear_tile<kDots + 1>();
      do {
        const Words* weights = weights_ + k_ * kDotVectors / Panel::kStepK;
        load_tile<kX>(x_->codes + k_, sizeof(Row));
        load_tile<kFirstW>(weights, sizeof panel_.steps[0]);
        Instruction::template add<kDots, kX, kFirstW>();
        load_tile<kFirstW + 1>(weights + 1, sizeof panel_.steps[0]);
        Instruction::template add<kDots + 1, kX, kFirstW + 1>();
        if (__builtin_expect((k_ += tile_k_) >= depth_, 0)) return step_across();
      } while (k_ & group_mask_);
    }

    JAXQ_INLINE void step_across() {
      k_ = 0, weights_ += 2;
      if (weights_ < panel_.steps[0] + kDotVectors) return;
      weights_ = panel_.steps[0], x_ = min(x_ + kTokenStep, last_x_);
    }

    const Panel& panel_;
    const Row *x_, *last_x_;
    const Words* weights_;
    size_t k_ = 0;
    const size_t tile_k_, depth_, group_mask_;
    Stored& stored_;  // Apart, so that the other members can stay in registers.
    bool is_odd_ = false;
  };

  template <bool kZeros>
  JAXQ_NOINLINE void multiply(const Panel& panel, const Row* x, int tokens, float* sums) const {
    const int groups = ceil_div(panel.depth, panel.group_depth);
    Stored stored;
    Pipeline pipeline(panel, x, tokens, tile_k_, stored);
    for (int token = 0; token < tokens; token += kTokenStep) {
      for (int vector = 0; vector < kDotVectors; vector += 2) {
        Floats totals[2][kTokenStep] = {};
        JAXQ_KEEP_LOOP
        for (int group = 0; group < groups; ++group) {
          pipeline.next([&](auto side, const Dots& dots) JAXQ_INLINED {
            const auto* first = reinterpret_cast<const char*>(opaque(x[token].groups + group));
            const auto scaler = panel.template scaler<kZeros>(group, vector + side);
            JAXQ_UNROLL
            for (int i = 0; i < kTokenStep; ++i) {
              // While AMX runs, only one port converts or multiplies, but two can add the bias.
              scaler.add(totals[side][i], Panel::kIsInteger ? dots[i] + kDotBiasBits : dots[i],
                         *reinterpret_cast<const TokenGroup*>(first + i * sizeof(Row)));
            }
          });
        }
        float* corner = opaque(sums + token * kDotChannels + vector * kLanes);
        JAXQ_UNROLL
        for (int i = 0; i < 2 * kTokenStep; ++i) {
          float* own = corner + i / 2 * kDotChannels + i % 2 * kLanes;
          store(own, load<Floats>(own) + totals[i % 2][i / 2]);
        }
      }
    }
  }

  const int tile_k_;
};

}  // namespace jaxq::cpu::JAXQ_ISA
