// The decoders of decode.h for ternary tiles.
#pragma once

#include "cpu/decode.h"

namespace jaxq::cpu::JAXQ_ISA {

// In the top of 16 bits a byte is a fraction. Times 3^n it wraps around to start with digit n,
// which one more multiplication by 3 carries out. With 4 for 3, the same gives a 2-bit field.
//
// This says how to get a chunk's digits. Each factor has 16 bits for [r: 2][half: 2].
struct ChunkRecipe {
  static constexpr int kStoredWords = 3, kDigits = 5;

  int source = 0;  // The sum of the stored words that channels 2g and 2g + 1 read. The byte is 3.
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

// A stored word serves channels 2g and 2g + 1 in turn, so both their lanes get a copy of it.
class TileDigits : public Runs<Ternary::kTileK, 2 * Ternary::kPairs> {
 public:
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    JAXQ_UNROLL
    for (int i = 0; i < kStoredWords; ++i) {
      const uint32_t* words = tile + 32 * i + 2 * first_channel;
      const Floats a = load<Floats>(words), b = load<Floats>(words + kLanes);
      const Floats even_g = every_other_g<0>(a, b, kEachLane);
      const Floats odd_g = every_other_g<1>(a, b, kEachLane);
      sources_[0][2 * i] = twice<0>(even_g, odd_g, kEachLane);
      sources_[1][2 * i] = twice<1>(even_g, odd_g, kEachLane);
      sources_[2][2 * i] = twice<2>(even_g, odd_g, kEachLane);
      sources_[3][2 * i] = twice<3>(even_g, odd_g, kEachLane);
    }
    const auto of_each_g = load<HalfOfWords>(tile + 32 * kStoredWords + first_channel / 2);
    const Words bytes = Words(__builtin_convertvector(of_each_g, WordPairs) << 32);
    JAXQ_UNROLL
    for (int t = 0; t < 4; ++t) {
      Words* sources = sources_[t];
      sources[1] = by_channel(sources[0], sources[2], kEachLane);
      sources[5] = by_channel(sources[4], (bytes >> 8 * t & 0xff) * 0x01010101, kEachLane);
    }
  }

 protected:
  // Of pair `i` of a run, one in each half of a lane.
  JAXQ_INLINE Words digits(unsigned run, int i) const {
    const ChunkRecipe& recipe = kRecipes[run / 4 * 2 + i / 2];
    auto bytes = UnsignedPairs(sources_[run % 4][recipe.source]);
    if (i % 2) bytes &= 0xff00;
    const UnsignedPairs fractions = bytes * UnsignedPairs(WordPairs{} + recipe.powers[i % 2]);
    return Words(multiply_high(fractions, UnsignedPairs(WordPairs{} + recipe.bases)));
  }

 private:
  static constexpr int kStoredWords = ChunkRecipe::kStoredWords;
  static constexpr ChunkRecipe kRecipes[] = {0, 1, 2, 3, 4, 5, 6, 7};
  static constexpr std::make_index_sequence<kLanes> kEachLane{};

  // These two shuffles are of floats, for which x86 has one instruction each.
  template <int kOdd, size_t... kLane>
  JAXQ_INLINE static Floats every_other_g(Floats a, Floats b, std::index_sequence<kLane...>) {
    return shuffle<(kLane / 4 * 8 + kOdd * 4 + kLane % 4)...>(a, b);
  }

  template <int kT, size_t... kLane>
  JAXQ_INLINE static Words twice(Floats even_g, Floats odd_g, std::index_sequence<kLane...>) {
    return Words(shuffle<(kLane / 4 * 4 + kT + (kLane & 2 ? kLanes : 0))...>(even_g, odd_g));
  }

  template <size_t... kLane>
  JAXQ_INLINE static Words by_channel(Words even, Words odd, std::index_sequence<kLane...>) {
    return shuffle<(kLane + kLane % 2 * kLanes)...>(even, odd);
  }

  Words sources_[4][2 * kStoredWords];  // [t][ChunkRecipe::source]. No chunk has source 3.
};

template <>
class TileCodes<Ternary> : public TileDigits {
 public:
  // The halves of a pair follow each other, so that they share the multiplications.
  JAXQ_INLINE static constexpr int input_offset(int i) { return i / 2 * 8 + i % 2; }

  JAXQ_INLINE Floats code(int run, int i) const {
    const Words digit = digits(run, i / 2) >> 16 * (i % 2);
#if defined(__AVX512F__)
    return _mm512_maskz_permutevar_ps(0xffff, _mm512_setr4_ps(-1, 0, 1, 2), __m512i(digit));
#elif defined(__AVX2__)
    return _mm256_permutevar_ps(Floats{-1, 0, 1, 2, -1, 0, 1, 2}, __m256i(digit));
#else
    return __builtin_convertvector(Ints(digit & 3) - 1, Floats);
#endif
  }
};

template <>
class TilePairs<Ternary> : public TileDigits {
 public:
  JAXQ_INLINE ShortPairs pair(int run, int i) const { return ShortPairs(digits(run, i)) - 1; }
};

}  // namespace jaxq::cpu::JAXQ_ISA
