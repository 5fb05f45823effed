// kDepth inputs of one token, as the dot products read them.
#pragma once

#include "cpu/dot/instructions.h"
#include "cpu/tokens.h"
#include "cpu/unpack/quads.h"

namespace jaxq::cpu::JAXQ_ISA {

// A group's dots of bytes are added to the bits of this float, whose last place is worth 1. So they
// are floats without a conversion.
constexpr float kDotBias = 0x1.8p23f;
constexpr int32_t kDotBiasBits = 0x4b400000;
static_assert(kLargestGroup * 128 * 128 < 1 << 22, "a group's dots must stay in the mantissa");

// What a token has for each group of the weights.
struct TokenGroup {
  float scale;
  float code_sum;  // At most 2^23, so exact.
  int32_t start;   // Of the dots: any bias, less the offset of unsigned weights.
};

// An odd number of cache lines keeps rows out of each other's cache sets.
template <class Instruction>
struct CodeRow {
  using Code = typename Instruction::Code;

  JAXQ_INLINE void set(const Piece& piece, const Matmul& matmul) {
    if constexpr (std::is_integral_v<Code>) {
      round(piece, matmul.weights);
    } else {
      for (int i = 0; i < kDepth; i += kLanes)
        store(codes + i, to_bf16(load<Floats>(piece.values + i)));
    }
    if constexpr (sizeof(Code) == 1) {
      for (int i = 0; i < kDepth; i += sizeof(ByteLanes)) {
        const auto bytes = load<ByteLanes>(codes + i);
        store(codes + i, as_quads(bytes, std::make_index_sequence<sizeof bytes>{}));
      }
    }
  }

  Code codes[kDepth];             // Bytes are in the order of quads.
  TokenGroup groups[kMaxGroups];  // Only for integers.

 private:
  JAXQ_INLINE void round(const Piece& piece, const Weights& w) {
    const int depth = group_depth(w);
    const int offset = Instruction::kUnsigned ? byte_offset(w.format) : 0;
    const int bias = sizeof(Code) == 1 && w.group_scales ? kDotBiasBits : 0;
    const bool needs_sums = offset || w.zeros;
    for (int first = 0, group = 0; first < kDepth; first += depth, ++group) {
      Ints lanes{};
      for (int i = first; i < first + depth; i += kLanes) {
        const Ints rounded = round_to_int16(load<Floats>(piece.values + i));
        store(codes + i, narrow<Code>(rounded));
        lanes += rounded;
      }
      const int sum = needs_sums ? fold(lanes, [](Ints a, Ints b) { return a + b; })[0] : 0;
      groups[group] = {piece.scales[group], float(sum), bias - offset * sum};
    }
  }

  template <size_t... kPlace>
  JAXQ_INLINE static ByteLanes as_quads(ByteLanes bytes, std::index_sequence<kPlace...>) {
    return shuffle<(kPlace / kStretchK * kStretchK + input_in_quads(kPlace % kStretchK))...>(bytes,
                                                                                             bytes);
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
