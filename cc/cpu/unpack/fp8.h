// Unpacks e4m3 by way of float16, whose subnormals survive on a thread that flushes float32's.
#pragma once

#include "cpu/convert.h"
#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

struct Fp8Levels : UnpackerOf<Fp8> {
  using Tile = Shorts[kRuns][kQuads][4];

  struct Run {
    JAXQ_INLINE Floats level(const Tile& tile, int t, int i) const {
      return from_f16(tile[index][t][i]) * kE4m3OverF16;
    }

    int index;
  };

  JAXQ_NOINLINE static void read(const uint32_t* words, int first_channel, Tile& tile) {
    for_each_word(Tag<Fp8>{}, words, first_channel, [&](int run, int t, Words bytes) {
      const ShortPairs halves = unzip(ShortPairs(bytes), kEachLane);
      store(&tile[run][t][0], high_bytes_as_f16(ShortPairs(Words(halves) << 8)));
      store(&tile[run][t][2], high_bytes_as_f16(halves));
    });
  }

  JAXQ_INLINE static Run run(int index) { return {index}; }

 private:
  // The shift copies the sign into the exponent's extra bit, and the mask clears it again.
  JAXQ_INLINE static Words high_bytes_as_f16(ShortPairs bytes) {
    return Words(bytes >> 1) & 0xbf80bf80;
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
