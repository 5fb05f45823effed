// int4: two's complement nibbles.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int4 : BitFields<4, 64> {
  static constexpr const char* kName = "int4";
  static constexpr Activations kPartners[] = {Activations::kInt8, Activations::kInt4,
                                              Activations::kFp8};

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    return in_mantissa(word, pair, kBF16Magic, kBF16One);
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) {
    return in_mantissa(word, pair, kF16Magic, kF16One);
  }

  // Four codes as signed bytes, times kByteFactor. A word has two such quads.
  static constexpr int kByteFactor = 16;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int quad) {
    return (quad ? word : word << 4) & 0xf0f0f0f0;
  }

  // The same four codes in e4m3, looked up by byte permutes.
  JAXQ_INLINE static uint32_t e4m3_quad(uint32_t word, int quad) {
    auto look_up = [](uint32_t nibbles) {
      const uint32_t positive = permute(0x44403800, 0x4e4c4a48, nibbles & 0x7777);  // 0 to 7
      const uint32_t negative = permute(0xcaccced0, 0xb8c0c4c8, nibbles & 0x7777);  // -8 to -1
      return permute(positive, negative, (nibbles >> 1 & 0x4444) | 0x3210);
    };
    return permute(look_up(word), look_up(word >> 16), quad ? 0x7531 : 0x6420);
  }
};

}  // namespace jaxq
