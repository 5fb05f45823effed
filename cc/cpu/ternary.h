// The decoders of decode.h for ternary tiles.
#pragma once

#include "cpu/decode.h"

namespace jaxq::cpu::JAXQ_ISA {

// A tile's digits, for two neighbouring inputs in each lane.
//
// In the top of 16 bits a byte is a fraction. Times 3^n it wraps around to start with digit n,
// which one more multiplication by 3 carries out. A stored word serves channels 2g and 2g + 1 in
// turn, so both their lanes get a copy of it, and a power of their own.
class TileDigits : public Runs<Ternary::kTileK, 4> {
 public:
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    Floats even_g[kStoredWords], odd_g[kStoredWords];
    JAXQ_UNROLL
    for (int i = 0; i < kStoredWords; ++i) {
      const uint32_t* words = tile + 32 * i + 2 * first_channel;
      const Floats a = load<Floats>(words), b = load<Floats>(words + kLanes);
      even_g[i] = every_other_g<0>(a, b, kEachLane);
      odd_g[i] = every_other_g<1>(a, b, kEachLane);
    }
    const auto bytes = load<HalfOfWords>(tile + 32 * kStoredWords + first_channel / 2);
    const Words last = Words(__builtin_convertvector(bytes, WordPairs) << 32);
    read_t<0>(even_g, odd_g, last);
    read_t<1>(even_g, odd_g, last);
    read_t<2>(even_g, odd_g, last);
    read_t<3>(even_g, odd_g, last);
  }

 protected:
  Words digits_[kRuns][kRunPairs];

 private:
  static constexpr int kStoredWords = 3, kDigits = 5;
  static constexpr int kChunks = Ternary::kTileK / Ternary::kChunkK;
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

  JAXQ_INLINE static Words by_channel(uint32_t even, uint32_t odd) {
    return Words(WordPairs{} + (uint64_t{odd} << 32 | even));
  }

  // The power of 3 that leads to an expanded word, in both halves. The last has no such digit.
  JAXQ_INLINE static constexpr uint32_t power(int word) {
    constexpr uint32_t kPowers[kDigits] = {1, 3, 9, 27, 81};
    return word < kStoredWords * kDigits ? kPowers[word % kDigits] * 0x00010001 : 0;
  }

  // `last` has the stored bytes of all four t, in the lanes of odd channels.
  template <int kT>
  JAXQ_INLINE void read_t(const Floats* even_g, const Floats* odd_g, Words last) {
    JAXQ_UNROLL
    for (int pair = 0; pair < Ternary::kPairs; ++pair) {
      UnsignedPairs fractions[kStoredWords];
      JAXQ_UNROLL
      for (int i = 0; i < kStoredWords; ++i) {
        const auto bytes = UnsignedPairs(twice<kT>(even_g[i], odd_g[i], kEachLane));
        fractions[i] = pair ? bytes & 0xff00 : bytes << 8;
      }
      JAXQ_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int even = 2 * chunk / kDigits,
                  odd = min((2 * chunk + 1) / kDigits, kStoredWords - 1);
        Words source = Words(fractions[even]);
        if (odd != even) source = select(Ints(by_channel(~0u, 0)), source, Words(fractions[odd]));
        const auto powers = UnsignedPairs(by_channel(power(2 * chunk), power(2 * chunk + 1)));
        Words digits = Words(multiply_high(UnsignedPairs(source) * powers, 3));
        if (chunk == kChunks - 1) {
          const Words fields = last >> (8 * kT + 2 * pair);
          digits |= (fields & 3) | (fields << 12 & 0x30000);
        }
        digits_[chunk / 2 * 4 + kT][chunk % 2 * 2 + pair] = digits;
      }
    }
  }
};

template <>
class TileCodes<Ternary> : public TileDigits {
 public:
  JAXQ_INLINE Floats code(int run, int i) const {
    const Words digit = digits_[run][i % kRunPairs] >> 16 * (i / kRunPairs);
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
  JAXQ_INLINE ShortPairs pair(int run, int i) const { return ShortPairs(digits_[run][i]) - 1; }
};

}  // namespace jaxq::cpu::JAXQ_ISA
