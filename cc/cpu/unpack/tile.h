// Reads a tile's words into vectors whose lanes are channels, and says what an unpacker is.
#pragma once

#include "cpu/shuffle.h"
#include "formats/formats.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kTileVectors = kTileN / kLanes;

// Every packing keeps inputs in pairs, 2t and 2t + 1 for a t below 4, and a word holds pairs that
// lie kPairStep inputs apart. Kernels follow that: they take a tile's inputs in runs, and a run is
// kPairs pairs with the same t. Four runs make a stretch of 16 or 32 inputs, which must share a
// scale. The long runs need fewer instructions.
constexpr int kPairStep = 8, kStretchRuns = 4;
constexpr int kShortRun = 2, kLongRun = 4;  // In pairs.
static_assert(kSmallestGroup == kShortRun * kPairStep, "short runs serve every group size");

// The order of a tile's inputs. A run has the first input of each pair and then the second of each,
// or with kByPair, one whole pair after another.
template <int kRunPairs, bool kByPair = false>
struct RunOrder {
  static constexpr int kPairs = kRunPairs, kRunK = 2 * kPairs;

  // Code i of a run is this half of this pair,
  JAXQ_INLINE static constexpr int pair(int i) { return kByPair ? i / 2 : i % kPairs; }
  JAXQ_INLINE static constexpr int half(int i) { return kByPair ? i % 2 : i / kPairs; }

  // and belongs to input first_input(run) + offset(i).
  JAXQ_INLINE static constexpr int first_input(unsigned run) {
    return run / kStretchRuns * kPairs * kPairStep + run % kStretchRuns * 2;
  }
  JAXQ_INLINE static constexpr int offset(int i) { return pair(i) * kPairStep + half(i); }
};

// g and t are the parts of a GPU's lane number, 4g + t: see formats/bitfields.h.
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

// An unpacker turns tiles into numbers, and kernels are templates over it. It derives from this,
// and adds:
//
//   Tile                   kLanes channels of a tile, in a form that is quick to take codes from
//   read(words, tiles)     fills the kTileVectors of these that a stored tile makes
//   level(tile, run, i)    code i of a run, as floats
template <class ItsDecoder, class ItsOrder, bool kHasZeros = false>
struct UnpackerOf {
  using Decoder = ItsDecoder;
  using Order = ItsOrder;
  static constexpr bool kZeros = kHasZeros;
  static constexpr bool kDecodesWholeRuns = false;  // Whether a run's codes share most of the work.
  static constexpr int kRuns = Decoder::kTileK / Order::kRunK;

 protected:
  // A word is cut into this many runs.
  static constexpr int kParts = Decoder::kPairs / Order::kPairs;

  // Calls keep(vector, run, words, part) for each run of a tile. The run is that part of the words.
  template <class Keep>
  JAXQ_INLINE static void for_each_run(const uint32_t* tile, Keep keep) {
    JAXQ_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      for_each_word(Tag<Decoder>{}, tile, v * kLanes,
                    [&](int chunk, int t, Words words) JAXQ_INLINED {
                      JAXQ_UNROLL
                      for (int part = 0; part < kParts; ++part) {
                        keep(v, (chunk * kParts + part) * kStretchRuns + t, words, part);
                      }
                    });
    }
  }

  // Moves a part's fields to where the first part's lie.
  JAXQ_INLINE static Words to_first_part(Words words, int part) {
    return words >> Decoder::shift(part * Order::kPairs);
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
