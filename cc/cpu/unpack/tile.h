// Reads a tile's words into vectors whose lanes are channels.
//
// Kernels take a tile's inputs a run at a time, and a run in four quads. Quad t holds inputs 2t,
// 2t + 1, 2t + 8 and 2t + 9 of its run, which every packing keeps in one word.
#pragma once

#include "cpu/shuffle.h"
#include "formats/formats.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kRunK = 16, kQuads = 4;
static_assert(kSmallestGroup % kRunK == 0, "a run has one scale");

// In its run, of code i of quad t. That code is half i % 2 of the quad's pair i / 2.
JAXQ_INLINE constexpr int input_of(int t, int i) { return 2 * t + i / 2 * 8 + i % 2; }

// Some packings store words as [g][t], for channels 2g and 2g + 1. These are the words of the even
// and of the odd g among kLanes channels.
struct ByG {
  JAXQ_INLINE explicit ByG(const uint32_t* words, int first_channel) {
    const auto a = load<Words>(words + 2 * first_channel);
    const auto b = load<Words>(words + 2 * first_channel + kLanes);
    even = every_other<0>(a, b, kEachLane), odd = every_other<1>(a, b, kEachLane);
  }

  Words even, odd;

 private:
  template <int kOdd, size_t... kLane>
  JAXQ_INLINE static Words every_other(Words a, Words b, std::index_sequence<kLane...>) {
    return shuffle<(kLane / 4 * 8 + kOdd * 4 + kLane % 4)...>(a, b);
  }
};

// Calls keep(chunk, t, words) for each field word of kLanes channels. Takes the tile from
// [vector][g][t][c][r] to [vector][c][t][g][r], where channel 2g + r is innermost.
template <class Decoder, class Keep>
JAXQ_INLINE void for_each_word(Tag<Decoder>, const uint32_t* tile, int first_channel, Keep keep) {
  constexpr int kSide = kLanes / 2;
  const uint32_t* words = tile + Decoder::word_index(first_channel, 0);
  JAXQ_UNROLL
  for (int column = 0; column < 8 * Decoder::kVectors; column += kSide) {
    WordPairs square[kSide];
    JAXQ_UNROLL
    for (int g = 0; g < kSide; ++g) {
      square[g] = load<WordPairs>(words + column / 8 * 128 + g * 16 + column % 8 * 2);
    }
    transpose(square);
    JAXQ_UNROLL
    for (int i = 0; i < kSide; ++i) {
      keep((column + i) / 8 * 2 + i % 2, (column + i) % 8 / 2, Words(square[i]));
    }
  }
}

// The same from [chunk][r][g][t], once the words that are not stored have been rebuilt.
template <int kWidth, class Keep>
JAXQ_INLINE void for_each_word(Tag<Dense<kWidth>>, const uint32_t* tile, int first_channel,
                               Keep keep) {
  using Decoder = Dense<kWidth>;
  Words even_g[Decoder::kLaneWords], odd_g[Decoder::kLaneWords];
  JAXQ_UNROLL
  for (int word = 0; word < Decoder::kStoredWords; ++word) {
    const ByG stored(tile + 32 * word, first_channel);
    even_g[word] = stored.even, odd_g[word] = stored.odd;
  }
  Decoder::rebuild(even_g);
  Decoder::rebuild(odd_g);
  JAXQ_UNROLL
  for (int chunk = 0; chunk < Decoder::kLaneWords / 2; ++chunk) {
    const Zipped<Words> even(even_g[2 * chunk], even_g[2 * chunk + 1]);
    const Zipped<Words> odd(odd_g[2 * chunk], odd_g[2 * chunk + 1]);
    JAXQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Zipped<WordPairs> by_t(WordPairs(even.halves[half]), WordPairs(odd.halves[half]));
      keep(chunk, 2 * half, Words(by_t.halves[0]));
      keep(chunk, 2 * half + 1, Words(by_t.halves[1]));
    }
  }
}

// An unpacker turns tiles into numbers. It has:
//
//   tile_k, tile_words   the size of a stored tile
//   kZeros               whether the weights have zeros
//   Tile                 kLanes channels of a tile, in a form that is quick to take codes from
//   read(words, first_channel, tile)
//   run(index)           whose level(tile, t, i) gives code i of quad t as floats, or whose
//                        pair(tile, t, pair) gives two codes as int16
//
// Kernels are templates over the unpacker. This is the base of one that serves a single decoder.
template <class Decoder>
struct UnpackerOf {
  static constexpr int tile_k = Decoder::kTileK, tile_words = Decoder::kTileWords;
  static constexpr int kRuns = tile_k / kRunK;
  static constexpr bool kZeros = false;
};

}  // namespace jaxq::cpu::JAXQ_ISA
