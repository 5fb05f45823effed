// Unpacks e4m3 by way of float16, whose subnormals survive on a thread that flushes float32's.
#pragma once

#include "cpu/convert.h"
#include "cpu/unpack/tile.h"

namespace jaxq::cpu::JAXQ_ISA {

struct Fp8Levels : UnpackerOf<Fp8, RunOrder<kShortRun>> {
  using Tile = Shorts[kRuns][Order::kPairs][2];

  JAXQ_NOINLINE static void read(const uint32_t* words, Tile* tiles) {
    for_each_run(words, [&](int v, int run, Words bytes, int) JAXQ_INLINED {
      const ShortPairs halves = unzip(ShortPairs(bytes), kEachLane);
      store(tiles[v][run][0], high_bytes_as_f16(ShortPairs(Words(halves) << 8)));
      store(tiles[v][run][1], high_bytes_as_f16(halves));
    });
  }

  JAXQ_INLINE static Floats level(const Tile& tile, int run, int i) {
    return from_f16(tile[run][Order::pair(i)][Order::half(i)]) * kE4m3OverF16;
  }

 private:
  // The shift copies the sign into the exponent's extra bit, and the mask clears it again.
  JAXQ_INLINE static Words high_bytes_as_f16(ShortPairs bytes) {
    return Words(bytes >> 1) & 0xbf80bf80;
  }
};

}  // namespace jaxq::cpu::JAXQ_ISA
