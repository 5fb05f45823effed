// Unpacks nibbles that stand for one of 16 levels: nf4, lut4, mxfp4 and nvfp4.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

template <class Decoder>
struct NibbleTiles : UnpackerOf<Decoder> {
  using Tile = Words[NibbleTiles::kRuns][kQuads];

  // Calls keep(run, t, words, part) for each quad, which is that part of the words: 0 or 1.
  template <class Keep>
  JAXQ_INLINE static void for_each_quad(const uint32_t* tile, int first_channel, Keep keep) {
    for_each_word(Tag<Decoder>{}, tile, first_channel, [&](int chunk, int t, Words words) {
      keep(2 * chunk, t, words, std::integral_constant<int, 0>{});
      keep(2 * chunk + 1, t, words, std::integral_constant<int, 1>{});
    });
  }

  // Where code i of a quad lies in its word.
  JAXQ_INLINE static constexpr int place(int part, int i) {
    return Decoder::shift(2 * part + i / 2, i % 2);
  }

  // `table` is the call's, if the decoder takes one.
  JAXQ_INLINE static float level_of(uint32_t nibble, const float* table) {
    return level<Decoder>(Decoder::field(nibble, 0, 0), table);
  }
};

#if JAXQ_LOOKS_UP_BYTES

// A register holds a table of 16 bytes, but not of 16 floats. So each byte of the floats is looked
// up in a table of its own, a plane, for a whole quad at once, and the bytes are zipped together.
template <class Decoder>
class TableLevels : public NibbleTiles<Decoder> {
  // A bfloat16 holds every level of e2m1, so its two low planes are zeros.
  static constexpr bool kFitsBF16 = std::is_same_v<Decoder, E2m1>;

 public:
  using typename NibbleTiles<Decoder>::Tile;

  struct Run {
    // The compiler shares the work among a quad's four codes.
    JAXQ_INLINE Floats level(const Tile& tile, int t, int i) const {
      const auto codes = ByteLanes(tile[index][t]);
      auto two_planes = [&](int first) {
        const Zipped<ByteLanes> bytes(look_up_bytes(planes[first], codes),
                                      look_up_bytes(planes[first + 1], codes));
        return ShortPairs(bytes.halves[i / 2]);
      };
      const Zipped<ShortPairs> floats(kFitsBF16 ? ShortPairs{} : two_planes(0), two_planes(2));
      return Floats(floats.halves[i % 2]);
    }

    const ByteLanes* planes;
    int index;
  };

  explicit TableLevels(const float* table) {
    for (int i = 0; i < int(sizeof(ByteLanes)); ++i) {
      const float level = this->level_of(i % kTableLevels, table);
      for (int byte = 0; byte < 4; ++byte) planes_[byte][i] = load<uint32_t>(&level) >> 8 * byte;
    }
  }

  JAXQ_NOINLINE static void read(const uint32_t* words, int first_channel, Tile& tile) {
    TableLevels::for_each_quad(words, first_channel, [&](int run, int t, Words word, auto part) {
      tile[run][t] = by_code<part>(word, std::make_index_sequence<sizeof(ByteLanes)>{});
    });
  }

  JAXQ_INLINE Run run(int index) const { return {planes_, index}; }

 private:
  // A quad's codes as bytes, [code][channel] in each four channels: the order that zipping undoes.
  template <int kPart, size_t... kByte>
  JAXQ_INLINE static Words by_code(Words words, std::index_sequence<kByte...>) {
    const auto low = ByteLanes(words & 0x0f0f0f0f), high = ByteLanes(words >> 4 & 0x0f0f0f0f);
    return Words(shuffle<source_of(kPart, kByte)...>(low, high));
  }

  static constexpr size_t source_of(int part, int byte) {
    const int channel = byte / 16 * 4 + byte % 4, place = TableLevels::place(part, byte / 4 % 4);
    return 4 * channel + place / 8 + (place % 8 ? sizeof(ByteLanes) : 0);
  }

  ByteLanes planes_[4];
};

#else

template <class Decoder>
class TableLevels : public NibbleTiles<Decoder> {
 public:
  using typename NibbleTiles<Decoder>::Tile;

  struct Run {
    JAXQ_INLINE Floats level(const Tile& tile, int t, int i) const {
      return look_up_floats(levels, tile[index][t] >> TableLevels::place(0, i));
    }

    const float* levels;
    int index;
  };

  explicit TableLevels(const float* table) {
    for (int i = 0; i < kTableLevels; ++i) levels_[i] = this->level_of(i, table);
  }

  JAXQ_NOINLINE static void read(const uint32_t* words, int first_channel, Tile& tile) {
    TableLevels::for_each_quad(words, first_channel, [&](int run, int t, Words word, int part) {
      tile[run][t] = word >> TableLevels::place(part, 0);
    });
  }

  JAXQ_INLINE Run run(int index) const { return {levels_, index}; }

 private:
  alignas(64) float levels_[kTableLevels];
};

#endif

}  // namespace jaxq::cpu::JAXQ_ISA
