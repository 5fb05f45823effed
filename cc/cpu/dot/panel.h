// A region's codes in the L1 cache, as the dot products read them, and what becomes of their sums.
//
// Integer sums are exact: in int32 within a region, and in float64 from one to the next. Groups are
// scaled one by one in the order of K, so a token's bits depend on neither batch nor instruction.
#pragma once

#include "cpu/dot/rows.h"
#include "cpu/region.h"

namespace jaxq::cpu::JAXQ_ISA {

static_assert(int64_t{kDepth} * 32768 * 128 <= INT32_MAX, "a region's sums must fit int32");

// One token needs four independent chains to hide the latency of a dot product.
constexpr int kDotVectors = 4, kDotChannels = kDotVectors * kLanes;

template <class Instruction>
class CodePanel {
  using Code = typename Instruction::Code;

 public:
  using Row = CodeRow<Instruction>;
  static constexpr bool kIsInteger = std::is_integral_v<Code>;
  static constexpr int kStepK = 4 / sizeof(Code);  // The inputs in a lane.

  template <class Unpacker>
  JAXQ_NOINLINE CodePanel(const Unpacker& unpacker, const Region& region)
      : groups(region),
        depth(region.depth()),
        group_depth(JAXQ_ISA::group_depth(region.operands.weights)),
        offset(Unpacker::kOffset),
        has_zeros(region.operands.weights.zeros) {
    using Decoder = typename Unpacker::Decoder;
    const Operands& operands = region.operands;
    const int64_t pitch = int64_t{operands.weights.n_tiles} * Decoder::kTileWords;
    JAXQ_KEEP_LOOP
    for (int channel = 0; channel < kDotChannels; channel += kTileN) {
      const auto* tile = operands.codes<Decoder>(region.corner.k, region.corner.channel + channel);
      const auto* upcoming = operands.codes<Decoder>(region.next.k, region.next.channel + channel);
      for (int k = 0; k < depth; k += Decoder::kTileK, tile += pitch, upcoming += pitch) {
        JAXQ_UNROLL
        for (int word = 0; word < Decoder::kTileWords; word += kCacheLine / 4) {
          __builtin_prefetch(upcoming + word, 0, 2);
        }
        Words* corner = &steps[k / kStepK][channel / kLanes];
        unpacker.read(tile, [&](int v, int stretch, int t, Words quads) JAXQ_INLINED {
          keep<Unpacker::kOffset>(corner + stretch * kStretchK / kStepK * kDotVectors + v, t, quads);
        });
      }
    }
  }

  // total += a group's dots with a token, times their scales
  template <bool kZeros>
  JAXQ_INLINE void add_scaled(Floats& total, typename Instruction::Dots dots, const Row& x,
                              int group, Floats scales, Floats zeros) const {
    if constexpr (kIsInteger) {
      Floats exact = __builtin_convertvector(dots, Floats);
      if (kZeros) exact = multiply_add(-zeros, broadcast(x.code_sums[group]), exact);
      total = multiply_add(exact * scales, broadcast(x.scales[group]), total);
    } else {
      total = multiply_add(dots, scales, total);
    }
  }

  // sums[kLanes] += a token's dots with weights that have no groups
  JAXQ_INLINE void add_exactly(double* sums, Ints dots, const Row& x, int vector) const {
    // The compiler vectorises plain loops well, and vectors that are wider than a register badly.
    int32_t lanes[kLanes];
    store(lanes, dots);
    if (has_zeros) {
      const Floats zeros = groups.zeros(0)[vector];
      for (int i = 0; i < kLanes; ++i) sums[i] += lanes[i] - double{zeros[i]} * x.code_sums[0];
    } else {
      JAXQ_KEEP_LOOP
      for (int i = 0; i < kLanes; ++i) sums[i] += lanes[i];
    }
  }

  const Groups<kDotVectors> groups;
  const int depth, group_depth, offset;
  const bool has_zeros;
  alignas(kCacheLine) Words steps[kDepth / kStepK][kDotVectors];

 private:
  // `stretch` points at the first step of a stretch, in one vector's column.
  template <int kOffset>
  JAXQ_INLINE static void keep(Words* stretch, int t, Words quads) {
    const auto bytes = Words(ByteLanes(quads) - uint8_t{Instruction::kUnsigned ? 0 : kOffset});
    if constexpr (sizeof(Code) == 1) {
      stretch[t * kDotVectors] = bytes;
    } else {
      stretch[t * kDotVectors] = pair_of_bytes<0>(bytes);
      stretch[(t + kStretchQuads) * kDotVectors] = pair_of_bytes<1>(bytes);
    }
  }

  // Bytes kFirst and kFirst + 2, which are of neighbouring inputs.
  template <int kFirst>
  JAXQ_INLINE static Words pair_of_bytes(Words bytes) {
    if constexpr (kIsInteger) {
      return Words(ShortPairs(bytes << (8 - 8 * kFirst)) >> 8);
    } else {
      const Floats low = __builtin_convertvector(Ints(bytes << (24 - 8 * kFirst)) >> 24, Floats);
      const Floats high = __builtin_convertvector(Ints(bytes << (8 - 8 * kFirst)) >> 24, Floats);
      return Words(low) >> 16 | Words(high);  // Their lower halves are zeros.
    }
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
