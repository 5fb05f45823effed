// nf4 and lut4: nibbles that index a table of levels, which comes with the weights.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

constexpr int kTableLevels = 16;

// A pair's two codes share a byte, so that their levels come out of a look-up side by side.
struct Table4 : BitFields<4, 64> {
  static constexpr bool kIsInteger = false;
  static constexpr bool kHasZeros = false;
  static constexpr bool kHasTable = true;

  JAXQ_INLINE static constexpr int shift(int pair, int half = 0) { return 8 * pair + 4 * half; }

  // An index into the table.
  JAXQ_INLINE static int field(uint32_t word, int pair, int half) {
    return word >> shift(pair, half) & 15;
  }

  // Two levels as 16-bit floats, given the low and the high bytes of all the levels.
  JAXQ_INLINE static uint32_t look_up_pair(uint32_t word, int pair, const ByteTable& low,
                                           const ByteTable& high) {
    return permute(low.look_up(word, pair / 2), high.look_up(word, pair / 2),
                   pair % 2 ? 0x7362 : 0x5140);
  }
};

// The number that a field stands for, in any format.
template <class Decoder>
JAXQ_INLINE float level(int field, const float* table) {
  return Decoder::kHasTable ? table[field] : Decoder::value(field);
}

}  // namespace jaxq
