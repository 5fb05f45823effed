// A format's levels as small integers, for the kernels that multiply codes as they are.
#pragma once

#include <cstdint>
#include <type_traits>

#include "problem.h"

namespace jaxq::cpu {

// What makes a level unsigned, as x86's products of bytes need. No level is above it in size.
template <class Decoder>
constexpr int kByteOffset = Decoder::kHasTable                 ? 128
                            : std::is_same_v<Decoder, E2m1>    ? 12
                            : std::is_same_v<Decoder, Ternary> ? 1
                                                               : 1 << (Decoder::kCodeBits - 1);

int byte_offset(FormatId format);

// Level i is values[i] * unit.
struct ByteLevels {
  int8_t values[kTableLevels];
  float unit;  // A power of two, or 0 if none makes all the levels fit.
};

ByteLevels to_byte_levels(const float* table);

// Whether every level of every matrix is such an integer.
bool fits_bytes(const Weights& weights);

}  // namespace jaxq::cpu
