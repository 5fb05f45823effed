// int4: two's complement nibbles.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

struct Int4 : BitFields<4, 64> {
  static constexpr Activations kPartners[] = {Activations::kInt8, Activations::kInt4,
                                              Activations::kFp8};

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) { return in_bf16(word, pair); }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) { return in_f16(word, pair); }

  // Four codes as signed bytes, times kByteFactor. A word has two such quads.
  static constexpr int kByteFactor = 16;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int quad) {
    return (quad ? word : word << 4) & 0xf0f0f0f0;
  }

  // The same four codes in e4m3, looked up by byte permutes.
  JAXQ_INLINE static uint32_t e4m3_quad(uint32_t word, int quad) {
    constexpr ByteTable kE4m3{
        {0x44403800, 0x4e4c4a48, 0xcaccced0, 0xb8c0c4c8}};  // 0 to 7, -8 to -1
    return permute(kE4m3.look_up(word, 0), kE4m3.look_up(word, 1), quad ? 0x7531 : 0x6420);
  }
};

}  // namespace jaxq
