// int2: two's complement pairs of bits.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int2 : BitFields<2, 128> {
  static constexpr Activations kPartners[] = {Activations::kInt8};

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    return in_bf16(word, pair, shift(pair) % 6);
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) {
    return in_f16(word, pair, shift(pair) % 10);
  }

  static constexpr int kByteFactor = 64;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int quad) {
    return word << (6 - 2 * quad) & 0xc0c0c0c0;
  }
};

}  // namespace jaxq
