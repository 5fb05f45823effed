// int4: two's complement nibbles.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int4 : BitFields<4, 64> {
  static constexpr const char* kName = "int4";

  JAXQ_INLINE static BiasedPair bf16_pair(uint32_t word, int pair) {
    return in_mantissa(word, pair, kBF16Magic);
  }

  JAXQ_INLINE static BiasedPair f16_pair(uint32_t word, int pair) {
    return in_mantissa(word, pair, kF16Magic);
  }
};

}  // namespace jaxq
