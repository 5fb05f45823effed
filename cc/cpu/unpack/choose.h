// Which unpacker of floats serves which decoder.
#pragma once

#include "cpu/operands.h"
#include "cpu/unpack/fields.h"
#include "cpu/unpack/fp8.h"
#include "cpu/unpack/table.h"
#include "cpu/unpack/ternary.h"

namespace jaxq::cpu::JAXQ_ISA {

// Calls visitor(std::integral_constant<int, pairs>) with the longest run, up to kLongest, that the
// weights' groups allow.
template <int kLongest, class Visitor>
void visit_run_length(const Weights& w, Visitor visitor) {
  if constexpr (kLongest >= kLongRun) {
    if (1u << w.group_shift >= kLongRun * kPairStep) {
      return visitor(std::integral_constant<int, kLongRun>{});
    }
  }
  visitor(std::integral_constant<int, kShortRun>{});
}

// Calls visitor(unpacker) with the one that gives a matrix's levels as floats.
template <class Visitor>
void visit_levels(const Operands& operands, Visitor visitor) {
  const Weights& w = operands.weights;
  visit_decoder(w.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (Decoder::kHasTable || std::is_same_v<Decoder, E2m1>) {
      visitor(TableLevels<Decoder>(operands.levels()));
    } else if constexpr (std::is_same_v<Decoder, Fp8>) {
      visitor(Fp8Levels{});
    } else if constexpr (std::is_same_v<Decoder, Ternary>) {
      visit_run_length<kLongRun>(w, [&](auto pairs) { visitor(TernaryDigits<pairs()>{}); });
    } else {
      static_assert(Decoder::kHasZeros, "a decoder that is not of integers needs an unpacker");
      visit_run_length<Decoder::kPairs>(w, [&](auto pairs) {
        w.zeros ? visitor(FieldLevels<Decoder, pairs(), true>{})
                : visitor(FieldLevels<Decoder, pairs(), false>{});
      });
    }
  });
}

}  // namespace jaxq::cpu::JAXQ_ISA
