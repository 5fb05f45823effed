// Unpacks nibbles that stand for one of 16 levels: nf4, lut4, mxfp4 and nvfp4.
#pragma once

#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

// `table` is the call's, if the decoder takes one.
template <class Decoder>
JAXQ_INLINE float level_of_nibble(uint32_t nibble, const float* table) {
  return level<Decoder>(Decoder::field(nibble, 0, 0), table);
}

#if JAXQ_LOOKS_UP_BYTES

// A register holds a table of 16 bytes, but not of 16 floats. So each byte of the floats is looked
// up in a table of its own, a plane, for a whole run at once, and the bytes are zipped together.
template <class Decoder>
class TableLevels : public UnpackerOf<Decoder, RunOrder<kShortRun>> {
  // A bfloat16 holds every level of e2m1, so its two low planes are zeros.
  static constexpr bool kFitsBF16 = std::is_same_v<Decoder, E2m1>;

 public:
  static constexpr bool kDecodesWholeRuns = true;

  // A run's codes as bytes, in the order that level() undoes.
  using Tile = ByteLanes[TableLevels::kRuns];

  explicit TableLevels(const float* table) {
    for (int i = 0; i < int(sizeof(ByteLanes)); ++i) {
      const float level = level_of_nibble<Decoder>(i % kTableLevels, table);
      for (int byte = 0; byte < 4; ++byte) planes_[byte][i] = load<uint32_t>(&level) >> 8 * byte;
    }
  }

  JAXQ_NOINLINE static void read(const uint32_t* words, Tile* tiles) {
    TableLevels::for_each_run(words, [&](int v, int run, Words fields, int part) JAXQ_INLINED {
      const Words bytes = by_byte(fields, std::make_index_sequence<sizeof(ByteLanes)>{});
      const Words nibbles[] = {bytes & 0x0f0f0f0f, bytes >> 4 & 0x0f0f0f0f};
      if constexpr (Decoder::shift(0, 1) == 4) {
        // A byte holds a pair, so a run is both nibbles of two bytes.
        const Zipped<WordPairs> runs{WordPairs(nibbles[0]), WordPairs(nibbles[1])};
        tiles[v][run] = ByteLanes(runs.halves[part]);
      } else {
        tiles[v][run] = ByteLanes(nibbles[part]);
      }
    });
  }

  // The compiler shares the work among a run's four codes.
  JAXQ_INLINE Floats level(const Tile& tile, int run, int i) const {
    auto two_planes = [&](int first) JAXQ_INLINED {
      const Zipped<ByteLanes> bytes(look_up_bytes(planes_[first], tile[run]),
                                    look_up_bytes(planes_[first + 1], tile[run]));
      return ShortPairs(bytes.halves[i / 2]);
    };
    if constexpr (kFitsBF16) {
      const Words both = Words(two_planes(2));
      return Floats(i % 2 ? both & 0xffff0000 : both << 16);
    } else {
      return Floats(Zipped<ShortPairs>(two_planes(0), two_planes(2)).halves[i % 2]);
    }
  }

 private:
  // Takes each four channels from [channel][byte] to [byte][channel], which zipping twice undoes.
  // bfloat16 is zipped once, and so needs [byte / 2][channel][byte % 2].
  template <size_t... kTo>
  JAXQ_INLINE static Words by_byte(Words words, std::index_sequence<kTo...>) {
    constexpr size_t kUnit = kFitsBF16 ? 2 : 1;  // The bytes that stay together.
    const auto bytes = ByteLanes(words);
    return Words(shuffle<(kTo / 16 * 16 + kTo / kUnit % 4 * 4 + kTo % 16 / (4 * kUnit) * kUnit +
                          kTo % kUnit)...>(bytes, bytes));
  }

  ByteLanes planes_[4];
};

#else

template <class Decoder>
class TableLevels : public UnpackerOf<Decoder, RunOrder<kShortRun>> {
 public:
  using Order = RunOrder<kShortRun>;
  using Tile = Words[TableLevels::kRuns];

  explicit TableLevels(const float* table) {
    for (int i = 0; i < kTableLevels; ++i) levels_[i] = level_of_nibble<Decoder>(i, table);
  }

  JAXQ_NOINLINE static void read(const uint32_t* words, Tile* tiles) {
    TableLevels::for_each_run(words, [&](int v, int run, Words fields, int part) JAXQ_INLINED {
      tiles[v][run] = TableLevels::to_first_part(fields, part);
    });
  }

  JAXQ_INLINE Floats level(const Tile& tile, int run, int i) const {
    return look_up_floats(levels_, tile[run] >> Decoder::shift(Order::pair(i), Order::half(i)));
  }

 private:
  alignas(64) float levels_[kTableLevels];
};

#endif

}  // namespace jaxq::cpu::JAXQ_ISA
