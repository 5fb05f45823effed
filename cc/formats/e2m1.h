// mxfp4 and nvfp4: four-bit floats, packed as int4's codes are, with a scale of one byte.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

// A code's sign and its three other bits move to their places in a wider float, which keeps the
// subnormal 0.5 right. That float is too small by the difference of the exponent biases. Kernels
// make up for it in the group's scale, since a level times a scale is exact in 16 bits.
struct E2m1 : BitFields<4, 64> {
  static constexpr bool kIsInteger = false;
  static constexpr bool kHasZeros = false;
  static constexpr int kScaleBytes = 1;

  static constexpr float kBF16Shortfall = 0x1p126f, kF16Shortfall = 0x1p14f;

  // One multiplication copies each code to both places.
  JAXQ_INLINE static uint32_t short_bf16_pair(uint32_t word, int pair) {
    const int place = shift(pair) % 8;
    const uint32_t codes = word >> (shift(pair) - place) & 0x000f000f << place;
    return codes * ((1 << 12 | 1 << 6) >> place) & 0x81c081c0;
  }

  // Here the two copies would overlap.
  JAXQ_INLINE static uint32_t short_f16_pair(uint32_t word, int pair) {
    const uint32_t codes = word << (12 - shift(pair));
    return mask_and_flip(codes, kSigns, codes >> 3 & 0x0e000e00);
  }

  JAXQ_INLINE static float value(int field) {
    const int halves = 0xc8643210u >> 4 * (field & 7) & 15;
    return float(field < 0 ? -halves : halves) / 2;
  }
};

}  // namespace jaxq
