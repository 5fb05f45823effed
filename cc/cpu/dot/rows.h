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

// An odd number of cache lines keeps rows out of each other's cache sets.
template <class Instruction, class Code = typename Instruction::Code>
struct CodeRow {
  JAXQ_INLINE void set(const Piece& piece, const Matmul& matmul) {
    const int depth = group_depth(matmul.weights);
    const int offset = Instruction::kUnsigned ? byte_offset(matmul.weights.format) : 0;
    const int bias = sizeof(Code) == 1 && matmul.weights.group_scales ? kDotBiasBits : 0;
    const bool needs_sums = offset || matmul.weights.zeros;
    for (int first = 0, group = 0; first < kDepth; first += depth, ++group) {
      Ints lanes{};
      for (int i = first; i < first + depth; i += kLanes) {
        const Ints rounded = round_to_int16(load<Floats>(piece.values + i));
        store(codes + i, narrow<Code>(rounded));
        lanes += rounded;
      }
      const int sum = needs_sums ? fold(lanes, [](Ints a, Ints b) { return a + b; })[0] : 0;
      code_sums[group] = float(sum), starts[group] = bias - offset * sum;
    }
    std::memcpy(scales, piece.scales, sizeof scales);
    if constexpr (sizeof(Code) == 1) {
      for (int i = 0; i < kDepth; i += sizeof(ByteLanes)) {
        const auto bytes = load<ByteLanes>(codes + i);
        store(codes + i, as_quads(bytes, std::make_index_sequence<sizeof bytes>{}));
      }
    }
  }

  Code codes[kDepth];  // Bytes are in the order of quads.
  float scales[kMaxGroups];
  float code_sums[kMaxGroups];  // At most 2^23, so exact.
  int32_t starts[kMaxGroups];   // Of the dots: any bias, less the offset of unsigned weights.

 private:
  template <size_t... kPlace>
  JAXQ_INLINE static ByteLanes as_quads(ByteLanes bytes, std::index_sequence<kPlace...>) {
    return shuffle<(kPlace / kStretchK * kStretchK + input_in_quads(kPlace % kStretchK))...>(bytes,
                                                                                             bytes);
  }
};

template <class Instruction>
struct CodeRow<Instruction, Bfloat16> {
  JAXQ_INLINE void set(const Piece& piece, const Matmul&) {
    for (int i = 0; i < kDepth; i += kLanes) {
      store(codes + i, to_bf16(load<Floats>(piece.values + i)));
    }
  }

  Bfloat16 codes[kDepth + kCacheLine / sizeof(Bfloat16)];
};

}  // namespace jaxq::cpu::JAXQ_ISA
