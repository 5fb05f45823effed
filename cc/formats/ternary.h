// ternary: five digits to a byte, in PTQ1_0's fixed-point code. Digit d stands for d - 1.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

// A tile is words [3][lane] and then bytes [lane]. They expand to the 16 words that the lane would
// hold in an 8-bit format, with a digit in each byte: word 5i + n has digit n of each byte of
// stored word i, and word 15 has the four 2-bit fields of the stored byte, the lowest first.
struct Ternary : BitFields<8, 128> {
  static constexpr bool kIsInteger = false;
  static constexpr bool kOftenPerChannel = false;
  static constexpr int kTileWords = 104;
  static constexpr bool kHasZeros = false;
  static constexpr Activations kPartners[] = {Activations::kInt8};

  // With P(n) = byte * 3^n >> 8, digit n is P(n + 1) - 3 P(n). The products fit 16-bit lanes.
  JAXQ_INLINE static void split_digits(uint32_t* digits, uint32_t bytes) {
    const uint32_t even = bytes & 0x00ff00ff, odd = permute(bytes, 0, 0x4341);
    uint32_t before = 0, power = 3;
    for (int n = 0; n < 5; ++n, power *= 3) {
      const uint32_t prefix = permute(even * power, odd * power, 0x7351);
      digits[n] = prefix - 3 * before;
      before = prefix;
    }
  }

  template <class Tile>
  JAXQ_INLINE static void read_lane(uint32_t* words, const Tile& tile, int lane) {
    for (int i = 0; i < 3; ++i) split_digits(words + 5 * i, tile.word(128 * i + 4 * lane));
    const uint32_t twice = tile.byte(384 + lane) * 0x1001;
    words[15] = (twice | twice << 6) & 0x03030303;
  }

  JAXQ_INLINE static int field(uint32_t word, int pair, int half) {
    return int(word >> shift(pair, half) & 3) - 1;
  }

  // The tile's codes as 32 pairs [word][pair] of 16-bit floats, each kPairFactor times its code.
  //
  // A byte is a fraction, and tripling a fraction carries its next digit over the point. Each byte
  // is put just under the top two bits of a 16-bit lane, which thus count the carries, modulo 4.
  // Those two bits are also a float's sign and highest exponent bit. Alone, in bfloat16 and float16
  // alike, 01 is 2, 11 is -2, and 00 and 10 are zeros. Adding one to every other product makes the
  // XOR of the counts before and after a tripling that very code: 2, 0 or -2 for digit 0, 1 or 2.
  // So a pair costs one multiply-add and one logic instruction.
  static constexpr bool kDecodesTiles = true;
  static constexpr int kPairFactor = -2;
  template <class Tile>
  JAXQ_INLINE static void read_pairs(uint32_t* pairs, const Tile& tile, int lane) {
    constexpr uint32_t kTop = 0xc000c000, kOne = 0x40004000;
    for (int i = 0; i < 3; ++i) {
      const uint32_t bytes = tile.word(128 * i + 4 * lane);
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t fraction = (pair ? bytes >> 2 : bytes << 6) & 0x3fc03fc0;
        uint32_t before = fraction, power = 3;
        for (int n = 0; n < 5; ++n, power *= 3) {
          const uint32_t after = fraction * power + (n % 2 ? 0 : kOne);
          pairs[2 * (5 * i + n) + pair] = (before ^ after) & kTop;
          before = after;
        }
      }
    }
    const uint32_t fields = tile.byte(384 + lane);
    pairs[30] = mask_and_flip(fields * 0x04004000, kTop, kOne);
    pairs[31] = mask_and_flip(fields * 0x01001000, kTop, kOne);
  }

  // A kernel that is short of instructions multiplies by the digits themselves, and takes off the
  // sum of x.
  static constexpr int kByteFactor = 1, kFieldOffset = 1;
  JAXQ_INLINE static uint32_t s8_quad(uint32_t word, int) {
    return (word + 0x7f7f7f7f) ^ 0x80808080;
  }
};

}  // namespace jaxq
