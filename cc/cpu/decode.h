// Turns a tile's packed codes into float vectors whose lanes are channels.
// This is all that the CPU kernels know about formats.
#pragma once

#include "cpu/simd.h"
#include "formats/bitfields.h"

namespace jaxq::cpu::JAXQ_ISA {

// The codes of kLanes channels in one tile. They come in runs: inputs that are decoded together,
// in an order that suits the format. No run crosses a multiple of 32 inputs, the smallest group,
// and the runs of earlier groups come first.
//
// This is for BitFields formats, where a run is a word. Other formats specialise it.
template <class Format>
class TileCodes {
 public:
  static constexpr int kRunK = 2 * Format::kPairs;

  // Code `i` of a run belongs to input first_input(run) + input_offset(i) of the tile.
  JAXQ_INLINE static constexpr int first_input(unsigned run) {
    return run / 4 * Format::kChunkK + run % 4 * 2;
  }
  JAXQ_INLINE static constexpr int input_offset(int i) {
    return i % Format::kPairs * 8 + i / Format::kPairs;
  }

  // Takes the tile's words from [vector][g][t][c][r] to [vector][c][t][g][r], where channel
  // 2g + r is innermost. That costs two or three shuffles for a vector of words.
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    constexpr int kSide = kLanes / 2;
    const uint32_t* words = tile + Format::word_index(first_channel, 0);
    JAXQ_UNROLL
    for (int column = 0; column < 8 * Format::kVectors; column += kSide) {
      WordPairs square[kSide];
      JAXQ_UNROLL
      for (int g = 0; g < kSide; ++g) {
        square[g] = load<WordPairs>(words + column / 8 * 128 + g * 16 + column % 8 * 2);
      }
      transpose(square);
      JAXQ_UNROLL
      for (int i = 0; i < kSide; ++i) {
        const int vector = (column + i) / 8, t = (column + i) % 8 / 2, c = i % 2;
        Words* halves = halves_[vector * 8 + c * 4 + t];
        halves[0] = (Words(square[i]) | kOnes) ^ kSignBits;
        halves[1] = (Words(square[i]) >> 16) ^ (kOnes | kSignBits);
      }
    }
  }

  // Format::field as a float, in two instructions rather than three. One mask keeps the field and
  // the exponent that makes its lowest bit worth 1, and an exact subtraction leaves the code.
  JAXQ_INLINE Floats code(int run, int i) const {
    const int shift = Format::shift(i % Format::kPairs);
    const uint32_t exponent = uint32_t(127 + 23 - shift) << 23;
    const uint32_t field = ((1u << Format::kBits) - 1) << shift;
    const float offset = (1 << (23 - shift)) + (1 << (Format::kBits - 1));
    return Floats(halves_[run][i / Format::kPairs] & (exponent | field)) - offset;
  }

 private:
  // Flipping a field's sign bit turns two's complement into an offset.
  static constexpr uint32_t kSignBits = 0xffffu / ((1u << Format::kBits) - 1)
                                        << (Format::kBits - 1);
  static constexpr uint32_t kOnes = 0xffff0000;

  // Each half of each word, below sixteen ones for code() to cut an exponent from.
  Words halves_[Format::kTileK / kRunK][2];
};

}  // namespace jaxq::cpu::JAXQ_ISA
