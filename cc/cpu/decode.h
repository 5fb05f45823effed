// Turns a tile's packed codes into vectors whose lanes are channels.
// With ternary.h, this is all that the CPU kernels know about tiles.
#pragma once

#include "cpu/convert.h"
#include "formats/formats.h"

namespace jaxq::cpu::JAXQ_ISA {

// A decoder holds the codes of kLanes channels in one tile. They come in runs: inputs that are
// decoded together, in an order that suits the format. No run crosses a multiple of 32 inputs, the
// smallest group, and the runs of earlier groups come first.
//
// Here a run is kRunPairs pairs of neighbouring inputs, with 8 inputs from one pair to the next.
template <int kTileK, int kPairs>
struct Runs {
  static constexpr int kRunPairs = kPairs;
  static constexpr int kRunK = 2 * kRunPairs;
  static constexpr int kRuns = kTileK / kRunK;

  // Code `i` of a run belongs to input first_input(run) + input_offset(i) of the tile.
  JAXQ_INLINE static constexpr int first_input(unsigned run) {
    return run / 4 * (8 * kRunPairs) + run % 4 * 2;
  }
  JAXQ_INLINE static constexpr int input_offset(int i) { return i % kRunPairs * 8 + i / kRunPairs; }
};

// In a BitFields format a run is a word, or the part of it that lies within 32 inputs.
template <class Decoder>
class WordRuns : public Runs<Decoder::kTileK, min(Decoder::kPairs, 4)> {
  static constexpr int kParts = Decoder::kPairs / WordRuns::kRunPairs;

 protected:
  // Calls keep(run, words) for each run. Takes the tile from [vector][g][t][c][r] to
  // [vector][c][t][g][r], where channel 2g + r is innermost, for two or three shuffles a vector.
  template <class Keep>
  JAXQ_INLINE static void read_runs(const uint32_t* tile, int first_channel, Keep&& keep) {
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
        const int vector = (column + i) / 8, t = (column + i) % 8 / 2, c = i % 2;
        JAXQ_UNROLL
        for (int part = 0; part < kParts; ++part) {
          keep(((vector * 2 + c) * kParts + part) * 4 + t,
               Words(square[i]) >> Decoder::shift(part * WordRuns::kRunPairs));
        }
      }
    }
  }
};

// Codes as floats. This is for two's complement bit fields, and other formats specialise it.
template <class Decoder>
class TileCodes : public WordRuns<Decoder> {
 public:
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    this->read_runs(tile, first_channel, [this](int run, Words words) {
      halves_[run][0] = (words | kOnes) ^ kSignBits;
      halves_[run][1] = (words >> 16) ^ (kOnes | kSignBits);
    });
  }

  // Decoder::field as a float, in two instructions rather than three. One mask keeps the field and
  // the exponent that makes its lowest bit worth 1, and an exact subtraction leaves the code.
  JAXQ_INLINE Floats code(int run, int i) const {
    const int shift = Decoder::shift(i % TileCodes::kRunPairs);
    const uint32_t exponent = uint32_t(127 + 23 - shift) << 23;
    const uint32_t field = ((1u << Decoder::kBits) - 1) << shift;
    const float offset = (1 << (23 - shift)) + (1 << (Decoder::kBits - 1));
    return Floats(halves_[run][i / TileCodes::kRunPairs] & (exponent | field)) - offset;
  }

 private:
  // Flipping a field's sign bit turns two's complement into an offset.
  static constexpr uint32_t kSignBits = 0xffffu / ((1u << Decoder::kBits) - 1)
                                        << (Decoder::kBits - 1);
  static constexpr uint32_t kOnes = 0xffff0000;

  // Each half of each word, below sixteen ones for code() to cut an exponent from.
  Words halves_[WordRuns<Decoder>::kRuns][2];
};

// e4m3 goes by way of float16, whose subnormals survive on a thread that flushes float32's.
template <>
class TileCodes<Fp8> : public WordRuns<Fp8> {
 public:
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    read_runs(tile, first_channel, [this](int run, Words words) {
      const ShortPairs halves = unzip(ShortPairs(words), std::make_index_sequence<kLanes>{});
      store(f16_[run][0], high_bytes_as_f16(ShortPairs(Words(halves) << 8)));
      store(f16_[run][1], high_bytes_as_f16(halves));
    });
  }

  JAXQ_INLINE Floats code(int run, int i) const {
    return from_f16(f16_[run][i % 2][i / 2]) * 0x1p8f;  // The exponent biases differ by 8.
  }

 private:
  // The shift copies the sign into the exponent's extra bit, and the mask clears it again.
  JAXQ_INLINE static Words high_bytes_as_f16(ShortPairs bytes) {
    return Words(bytes >> 1) & 0xbf80bf80;
  }

  Shorts f16_[kRuns][Fp8::kPairs][2];
};

template <class Decoder>
constexpr bool kHasIntegerCodes = takes<Decoder>(Activations::kInt8);

// Codes as int16, for two neighbouring inputs in each lane.
template <class Decoder>
class TilePairs : public WordRuns<Decoder> {
 public:
  JAXQ_INLINE void read(const uint32_t* tile, int first_channel) {
    this->read_runs(tile, first_channel, [this](int run, Words words) { words_[run] = words; });
  }

  // Code `i` of a run and the next input's, for `i` below kRunK / 2.
  JAXQ_INLINE ShortPairs pair(int run, int i) const {
    constexpr int kSpare = 16 - Decoder::kBits;
    return ShortPairs(words_[run] << (kSpare - Decoder::shift(i))) >> kSpare;
  }

 private:
  Words words_[WordRuns<Decoder>::kRuns];
};

}  // namespace jaxq::cpu::JAXQ_ISA
