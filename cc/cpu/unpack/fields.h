// Unpacks two's complement codes of any width.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// Each half of each word, [chunk][t][half], below sixteen ones to cut an exponent from.
using FieldTile = Words[4][kQuads][2];

template <class Decoder>
JAXQ_NOINLINE void read_fields(const uint32_t* words, int first_channel, FieldTile& tile) {
  static_assert(Decoder::kTileK / Decoder::kChunkK <= std::extent_v<FieldTile>);
  // Flipping a code's sign bit turns two's complement into an offset.
  constexpr uint32_t kSigns = 0xffffu / ((1u << Decoder::kBits) - 1) << (Decoder::kCodeBits - 1);
  constexpr uint32_t kOnes = 0xffff0000;
  for_each_word(Tag<Decoder>{}, words, first_channel, [&](int chunk, int t, Words fields) {
    tile[chunk][t][0] = (fields | kOnes) ^ kSigns;
    tile[chunk][t][1] = (fields >> 16) ^ (kOnes | kSigns);
  });
}

// A code becomes a float in two instructions. One mask keeps its bits, and the exponent that makes
// the lowest of them worth 1. An exact subtraction then leaves the code. Masks are data, so all
// widths share one kernel.
template <bool kHasZeros>
class FieldLevels {
 public:
  using Tile = FieldTile;
  static constexpr bool kZeros = kHasZeros;

  struct Run {
    JAXQ_INLINE Floats level(const Tile& tile, int t, int i) const {
      return Floats(tile[chunk][t][i % 2] & masks[i / 2]) - offsets[i / 2];
    }

    Words masks[2];  // For each pair of a quad.
    Floats offsets[2];
    int chunk;
  };

  template <class Decoder>
  explicit FieldLevels(Tag<Decoder>)
      : tile_k(Decoder::kTileK), tile_words(Decoder::kTileWords), read(read_fields<Decoder>) {
    for (int index = 0; index < tile_k / kRunK; ++index) {
      Run& run = runs_[index];
      run.chunk = index * kRunK / Decoder::kChunkK;
      for (int pair = 0; pair < 2; ++pair) {
        const int shift = Decoder::shift((2 * index + pair) % Decoder::kPairs);
        const uint32_t exponent = uint32_t(127 + 23 - shift) << 23;
        run.masks[pair] = Words{} + (exponent | ((1u << Decoder::kCodeBits) - 1) << shift);
        run.offsets[pair] = broadcast((1 << (23 - shift)) + (1 << (Decoder::kCodeBits - 1)));
      }
    }
  }

  JAXQ_INLINE const Run& run(int index) const { return runs_[index]; }

  const int tile_k, tile_words;
  void (*const read)(const uint32_t*, int, Tile&);

 private:
  Run runs_[Int2::kTileK / kRunK];  // The longest tile.
};

// For integer activations.
template <class Decoder>
struct FieldPairs : UnpackerOf<Decoder> {
  using Tile = Words[Decoder::kTileK / Decoder::kChunkK][kQuads];

  struct Run {
    JAXQ_INLINE ShortPairs pair(const Tile& tile, int t, int pair) const {
      constexpr int kSpare = 16 - Decoder::kCodeBits;
      const int shift = Decoder::shift((2 * index + pair) % Decoder::kPairs);
      return ShortPairs(tile[2 * index / Decoder::kPairs][t] << (kSpare - shift)) >> kSpare;
    }

    unsigned index;
  };

  JAXQ_INLINE static void read(const uint32_t* words, int first_channel, Tile& tile) {
    for_each_word(Tag<Decoder>{}, words, first_channel,
                  [&](int chunk, int t, Words fields) { tile[chunk][t] = fields; });
  }

  JAXQ_INLINE static Run run(unsigned index) { return {index}; }
};

}  // namespace jaxq::cpu::JAXQ_ISA
