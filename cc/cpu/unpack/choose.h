// Which unpacker serves which decoder. This folder is all that the CPU kernels know of packings.
#pragma once

#include "cpu/unpack/fields.h"
#include "cpu/unpack/fp8.h"
#include "cpu/unpack/table.h"
#include "cpu/unpack/ternary.h"
#include "problem.h"

namespace jaxq::cpu::JAXQ_ISA {

// Calls visitor(unpacker) with the one that gives a matrix's levels as floats.
template <class Visitor>
void visit_levels(const Weights& w, int64_t matrix, Visitor visitor) {
  visit_decoder(w.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (Decoder::kHasTable || std::is_same_v<Decoder, E2m1>) {
      visitor(TableLevels<Decoder>(w.levels_of(matrix)));
    } else if constexpr (std::is_same_v<Decoder, Fp8>) {
      visitor(Fp8Levels{});
    } else if constexpr (std::is_same_v<Decoder, Ternary>) {
      visitor(TernaryDigits{});
    } else {
      static_assert(Decoder::kHasZeros, "a decoder that is not of integers needs an unpacker");
      w.zeros ? visitor(FieldLevels<true>(tag)) : visitor(FieldLevels<false>(tag));
    }
  });
}

// The same for codes as int16, if the format takes integer activations.
template <class Visitor>
void visit_pairs(const Weights& w, Visitor visitor) {
  visit_decoder(w.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (std::is_same_v<Decoder, Ternary>) {
      visitor(TernaryDigits{});
    } else if constexpr (takes<Decoder>(Activations::kInt8)) {
      visitor(FieldPairs<Decoder>{});
    }
  });
}

}  // namespace jaxq::cpu::JAXQ_ISA
