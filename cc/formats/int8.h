// int8: two's complement bytes.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int8 : BitFields<8, 64> {
  static constexpr Activations kPartners[] = {Activations::kInt8, Activations::kInt16};

  // bfloat16's mantissa takes only the low seven bits. The sign bit lands in the exponent of the
  // addend instead, and doubles it from -128 to -256.
  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    const uint32_t codes = word >> shift(pair);
    return {mask_and_flip(codes, 0x007f007f, kBF16Magic), kBF16One,
            mask_and_flip(codes, 0x00800080, kBF16Magic | kSigns)};
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) { return in_f16(word, pair); }

  static constexpr int kByteFactor = 1;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int) { return word; }
};

}  // namespace jaxq
