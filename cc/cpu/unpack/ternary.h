// Unpacks ternary digits.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// A byte holds five digits as a fraction in base 3. Put in the top of 16 bits and multiplied by
// 3^n, it wraps around and starts with digit n. Multiplied by 3 once more, it carries that digit
// into the upper half of the product. With 4 in place of 3, the same steps give a 2-bit field.
//
// These are the factors for a chunk of 16 inputs. Each has 16 bits for [channel 2g + r: 2][half:
// 2].
struct ChunkRecipe {
  static constexpr int kStoredWords = 3, kDigits = 5;

  // The stored words that channels 2g and 2g + 1 read, added up. The lone byte counts as word 3.
  int source = 0;
  uint64_t powers[Ternary::kPairs] = {}, bases = 0;

  JAXQ_INLINE constexpr ChunkRecipe(int chunk) {
    for (int r = 0; r < 2; ++r) {
      const int word = 2 * chunk + r;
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

// The halves of a pair share their multiplications.
template <int kRunPairs>
class TernaryDigits : public UnpackerOf<Ternary, RunOrder<kRunPairs, true>> {
  static constexpr int kStoredWords = ChunkRecipe::kStoredWords;

 public:
  using Order = RunOrder<kRunPairs, true>;
  using Tile = Words[kStretchRuns][2 * kStoredWords];  // [t][ChunkRecipe::source], which is never 3

  JAXQ_NOINLINE static void read(const uint32_t* words, Tile* tiles) {
    JAXQ_UNROLL
    for (int v = 0; v < kTileVectors; ++v) read_channels(words, v * kLanes, tiles[v]);
  }

  JAXQ_INLINE static Floats level(const Tile& tile, int run, int i) {
    const Words digit = digits(tile, run, Order::pair(i)) >> 16 * Order::half(i);
#if defined(__AVX512F__)
    return _mm512_maskz_permutevar_ps(0xffff, _mm512_setr4_ps(-1, 0, 1, 2), __m512i(digit));
#elif defined(__AVX2__)
    return _mm256_permutevar_ps(Floats{-1, 0, 1, 2, -1, 0, 1, 2}, __m256i(digit));
#else
    return __builtin_convertvector(Ints(digit & 3) - 1, Floats);
#endif
  }

  // A pair's digits, one in each half of a lane.
  JAXQ_INLINE static Words digits(const Tile& tile, unsigned run, int pair) {
    const ChunkRecipe& recipe = kRecipes[run / kStretchRuns * (kRunPairs / 2) + pair / 2];
    auto bytes = UnsignedPairs(tile[run % kStretchRuns][recipe.source]);
    if (pair % 2) bytes &= 0xff00;
    const UnsignedPairs fractions = bytes * UnsignedPairs(WordPairs{} + recipe.powers[pair % 2]);
    return Words(multiply_high(fractions, UnsignedPairs(WordPairs{} + recipe.bases)));
  }

 private:
  static constexpr ChunkRecipe kRecipes[] = {0, 1, 2, 3, 4, 5, 6, 7};

  // A stored word serves channels 2g and 2g + 1 in turn, so both their lanes get a copy of it.
  JAXQ_INLINE static void read_channels(const uint32_t* words, int first_channel, Tile& tile) {
    JAXQ_UNROLL
    for (int i = 0; i < kStoredWords; ++i) {
      const ByG stored(words + 32 * i, first_channel);
      tile[0][2 * i] = twice<0>(stored, kEachLane);
      tile[1][2 * i] = twice<1>(stored, kEachLane);
      tile[2][2 * i] = twice<2>(stored, kEachLane);
      tile[3][2 * i] = twice<3>(stored, kEachLane);
    }
    const auto of_each_g = load<HalfOfWords>(words + 32 * kStoredWords + first_channel / 2);
    const Words bytes = Words(__builtin_convertvector(of_each_g, WordPairs) << 32);
    JAXQ_UNROLL
    for (int t = 0; t < kStretchRuns; ++t) {
      Words* sources = tile[t];
      sources[1] = by_channel(sources[0], sources[2], kEachLane);
      sources[5] = by_channel(sources[4], (bytes >> 8 * t & 0xff) * 0x01010101, kEachLane);
    }
  }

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
