// fp8: e4m3 bytes. The two NaN codes are never stored, and decode as 480.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

// Each decoder moves the exponent and mantissa to their places in a wider float, which keeps
// subnormals right, and then multiplies by the difference of the exponent biases.
struct Fp8 : BitFields<8, 64> {
  static constexpr bool kIsInteger = false;
  static constexpr bool kHasZeros = false;
  static constexpr Activations kPartners[] = {Activations::kFp8};

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    return {spread(word, pair, 4), 0x7b807b80, 0};  // 2^120
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) {
    return {spread(word, pair, 1), 0x5c005c00, 0};  // 2^8
  }

  JAXQ_INLINE static uint32_t e4m3_quad(uint32_t word, int) { return word; }

  // Without float32 subnormals, which a CPU may flush.
  JAXQ_INLINE static float value(int field) {
    const int exponent = field >> 3 & 15, mantissa = field & 7;
    const int steps = exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
    return float(field < 0 ? -steps : steps) / 512;
  }

 private:
  // Each code is sign-extended to 16 bits, so that a copy of its sign is shifted to the top.
  JAXQ_INLINE static uint32_t spread(uint32_t word, int pair, int extra_exponent_bits) {
    const uint32_t codes = permute(word, 0, pair ? 0xb391 : 0xa280) << (8 - extra_exponent_bits);
    return codes & (kSigns | 0x7f007f00 >> extra_exponent_bits);
  }
};

}  // namespace jaxq
