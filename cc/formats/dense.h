// int3, int5 and int6: two's complement codes whose width is no power of two, with no wasted bits.
#pragma once

#include "formats/bitfields.h"

namespace jaxq {

// A lane holds the words of a format with wider fields, but only the first kStoredWords are stored,
// as [word][lane]. The other words' codes lie in the spare top bits of the stored fields: read
// from one stored word to the next, a field's spare bits spell out that field of the other words.
template <int kWidth>
struct Dense : BitFields<kWidth <= 4 ? 4 : 8, 64, kWidth> {
  static constexpr int kSpareBits = Dense::kBits - kWidth;
  static constexpr int kStoredWords = Dense::kTileWords / 32;

  // Fills in the words that are not stored. Word may be a SIMD vector. Above its code, every field
  // holds junk.
  template <class Word>
  JAXQ_INLINE static void rebuild(Word* words) {
    constexpr uint32_t kEveryField = 0xffffffff / ((1u << Dense::kBits) - 1);
    JAXQ_UNROLL
    for (int spare = 0; spare < kStoredWords * kSpareBits; ++spare) {
      const int from = spare % kSpareBits, to = spare % kWidth;
      if (from != 0 && to != 0) continue;  // It moved along with the bit below it.
      const Word moved = words[spare / kSpareBits] >> (kWidth + from - to);
      Word& word = words[kStoredWords + spare / kWidth];
      word = to == 0 ? moved : blend(((1u << to) - 1) * kEveryField, word, moved);
    }
  }

  template <class Tile>
  JAXQ_INLINE static void read_lane(uint32_t* words, const Tile& tile, int lane) {
    for (int i = 0; i < kStoredWords; ++i) words[i] = tile.word(128 * i + 4 * lane);
    rebuild(words);
  }

  JAXQ_INLINE static AffinePair bf16_pair(uint32_t word, int pair) {
    return Dense::in_bf16(word, pair, Dense::shift(pair) % 8);
  }

  JAXQ_INLINE static AffinePair f16_pair(uint32_t word, int pair) {
    return Dense::in_f16(word, pair, Dense::shift(pair) % 8);
  }
};

using Int3 = Dense<3>;
using Int5 = Dense<5>;
using Int6 = Dense<6>;

}  // namespace jaxq
