// Unpacks two's complement codes of any width.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// A code becomes a float in two instructions. One mask keeps its bits, and the exponent that makes
// the lowest of them worth 1. An exact subtraction then leaves the code.
template <class Decoder, int kRunPairs, bool kHasZeros>
struct FieldLevels : UnpackerOf<Decoder, RunOrder<kRunPairs>, kHasZeros> {
  using Order = RunOrder<kRunPairs>;
  // Each half of a run's word, below sixteen ones to cut an exponent from.
  using Tile = Words[FieldLevels::kRuns][2];

  JAXQ_NOINLINE static void read(const uint32_t* words, Tile* tiles) {
    // Flipping a code's sign bit turns two's complement into an offset.
    constexpr uint32_t kSigns = 0xffffu / ((1u << Decoder::kBits) - 1) << (Decoder::kCodeBits - 1);
    constexpr uint32_t kOnes = 0xffff0000;
    FieldLevels::for_each_run(words, [&](int v, int run, Words fields, int part) JAXQ_INLINED {
      tiles[v][run][0] = (FieldLevels::to_first_part(fields, part) | kOnes) ^ kSigns;
      tiles[v][run][1] = (FieldLevels::to_first_part(fields, part) >> 16) ^ (kOnes | kSigns);
    });
  }

  JAXQ_INLINE static Floats level(const Tile& tile, int run, int i) {
    const int shift = Decoder::shift(Order::pair(i));
    const uint32_t exponent = uint32_t(127 + 23 - shift) << 23;
    const uint32_t code = ((1u << Decoder::kCodeBits) - 1) << shift;
    const float offset = (1 << (23 - shift)) + (1 << (Decoder::kCodeBits - 1));
    return Floats(tile[run][Order::half(i)] & (exponent | code)) - offset;
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
