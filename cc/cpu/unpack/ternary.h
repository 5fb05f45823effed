// Unpacks ternary digits.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// A byte holds five digits as a fraction in base 3. Put in the top of 16 bits and multiplied by
// 3^n, it wraps around and starts with digit n. Multiplied by 3 once more, it carries that digit
// into the upper half of the product. With 4 in place of 3, the same steps give a 2-bit field.
//
// These are the factors for one run. Each has 16 bits for [channel 2g + r: 2][half: 2].
struct RunRecipe {
  static constexpr int kStoredWords = 3, kDigits = 5;

  // The stored words that channels 2g and 2g + 1 read, added up. The lone byte counts as word 3.
  int source = 0;
  uint64_t powers[Ternary::kPairs] = {}, bases = 0;

  JAXQ_INLINE constexpr RunRecipe(int run) {
    for (int r = 0; r < 2; ++r) {
      const int word = 2 * run + r;
      const bool in_byte = word == kStoredWords * kDigits;
      source += word / kDigits;
      for (int half = 0; half < 2; ++half) {
        const int place = 32 * r + 16 * half;
        const uint64_t base = in_byte ? 4 : 3;
        bases |= base << place;
        for (int pair = 0; pair < Ternary::kPairs; ++pair) {
          uint64_t power = pair ? 1 : 256;  // The first pair's bytes must move to the top.
          const int digit = in_byte ? 3 - 2 * half - pair : word % kDigits;
          for (int n = 0; n < digit; ++n) power *= base;
          powers[pair] |= power << place;
        }
      }
    }
  }
};

// For float and for integer activations.
class TernaryDigits : public UnpackerOf<Ternary> {
  static constexpr int kStoredWords = RunRecipe::kStoredWords;

 public:
  using Tile = Words[2 * kStoredWords][kQuads];  // By RunRecipe::source, which is never 3.

  struct Run {
    JAXQ_INLINE Floats level(const Tile& tile, int t, int i) const {
      const Words digit = digits(tile, t, i / 2) >> 16 * (i % 2);
#if defined(__AVX512F__)
      return _mm512_maskz_permutevar_ps(0xffff, _mm512_setr4_ps(-1, 0, 1, 2), __m512i(digit));
#elif defined(__AVX2__)
      return _mm256_permutevar_ps(Floats{-1, 0, 1, 2, -1, 0, 1, 2}, __m256i(digit));
#else
      return __builtin_convertvector(Ints(digit & 3) - 1, Floats);
#endif
    }

    JAXQ_INLINE ShortPairs pair(const Tile& tile, int t, int pair) const {
      return ShortPairs(digits(tile, t, pair)) - 1;
    }

    // One in each half of a lane.
    JAXQ_INLINE Words digits(const Tile& tile, int t, int pair) const {
      auto bytes = UnsignedPairs(tile[recipe.source][t]);
      if (pair) bytes &= 0xff00;
      const UnsignedPairs fractions = bytes * UnsignedPairs(WordPairs{} + recipe.powers[pair]);
      return Words(multiply_high(fractions, UnsignedPairs(WordPairs{} + recipe.bases)));
    }

    const RunRecipe& recipe;
  };

  // A stored word serves channels 2g and 2g + 1 in turn, so both their lanes get a copy of it.
  JAXQ_NOINLINE static void read(const uint32_t* words, int first_channel, Tile& tile) {
    JAXQ_UNROLL
    for (int i = 0; i < kStoredWords; ++i) {
      const ByG stored(words + 32 * i, first_channel);
      tile[2 * i][0] = twice<0>(stored, kEachLane);
      tile[2 * i][1] = twice<1>(stored, kEachLane);
      tile[2 * i][2] = twice<2>(stored, kEachLane);
      tile[2 * i][3] = twice<3>(stored, kEachLane);
    }
    const auto of_each_g = load<HalfOfWords>(words + 32 * kStoredWords + first_channel / 2);
    const Words bytes = Words(__builtin_convertvector(of_each_g, WordPairs) << 32);
    JAXQ_UNROLL
    for (int t = 0; t < kQuads; ++t) {
      tile[1][t] = by_channel(tile[0][t], tile[2][t], kEachLane);
      tile[5][t] = by_channel(tile[4][t], (bytes >> 8 * t & 0xff) * 0x01010101, kEachLane);
    }
  }

  JAXQ_INLINE static Run run(int index) { return {kRecipes[index]}; }

 private:
  static constexpr RunRecipe kRecipes[kRuns] = {0, 1, 2, 3, 4, 5, 6, 7};

  // As floats, for which x86 has this shuffle in one instruction.
  template <int kT, size_t... kLane>
  JAXQ_INLINE static Words twice(const ByG& words, std::index_sequence<kLane...>) {
    const auto even = Floats(words.even), odd = Floats(words.odd);
    return Words(shuffle<(kLane / 4 * 4 + kT + (kLane & 2 ? kLanes : 0))...>(even, odd));
  }

  template <size_t... kLane>
  JAXQ_INLINE static Words by_channel(Words even, Words odd, std::index_sequence<kLane...>) {
    return shuffle<(kLane + kLane % 2 * kLanes)...>(even, odd);
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
