// sub1's dictionary on the host, and the conversions to and from its code streams.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace jaxq::cpu {

extern const sub1::Entry kSub1Dictionary[sub1::kEntries];

// Row r has the codes from offsets[r] up to offsets[r + 1].
struct Sub1Stream {
  std::vector<uint16_t> codes;
  std::vector<int32_t> offsets;
};

// Codes each row of symbols[n][k] with the longest entries that match, as QMoE does.
// Throws std::invalid_argument for a byte that is no sub1::Symbol, or for 2^31 codes or more.
Sub1Stream encode_sub1(const uint8_t* symbols, size_t n, size_t k);

void dequantize_sub1(const Operands& operands, float* out);

}  // namespace jaxq::cpu
