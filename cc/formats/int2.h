// int2: two's complement pairs of bits.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int2 : BitFields<2, 128> {
  static constexpr const char* kName = "int2";
  static constexpr Activations kPartners[] = {Activations::kInt8};

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    return in_place(word, pair, kBF16Magic, kBF16One, 7);
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) {
    return in_place(word, pair, kF16Magic, kF16One, 10);
  }

  static constexpr int kByteFactor = 64;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int quad) {
    return word << (6 - 2 * quad) & 0xc0c0c0c0;
  }

 private:
  // As in_mantissa, but a mantissa has room for several fields, which share one shift. The factor
  // undoes a field's place.
  JAXQ_INLINE static AffinePair in_place(uint32_t word, int pair, uint32_t magic, uint32_t one,
                                         int mantissa_bits) {
    const int place = shift(pair) % (mantissa_bits / 2 * 2);
    const uint32_t offset = magic | 0x00020002u << place;
    const uint32_t lower = (0x00010001u << mantissa_bits) * place;
    return {mask_and_flip(word >> (shift(pair) - place), 0x00030003u << place, offset), one - lower,
            (offset - lower) | kSigns};
  }
};

}  // namespace jaxq
