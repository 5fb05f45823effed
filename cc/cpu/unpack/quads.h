// Unpacks levels as unsigned bytes, for the kernels that multiply codes as they are.
//
// A lane holds a quad: four of one channel's levels, each plus kByteOffset. A stretch of 16 inputs
// has four quads, and quad t has inputs 2t, 2t + 8, 2t + 1 and 2t + 9, as int8's words do.
#pragma once

#include "cpu/byte_levels.h"
#include "cpu/operands.h"
#include "cpu/unpack/ternary.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kStretchK = 16, kStretchQuads = 4;
constexpr uint32_t kEachByte = 0x01010101;

// The input of a stretch that comes at this place in its quads.
JAXQ_INLINE constexpr size_t input_in_quads(size_t place) {
  return place / 4 * 2 + place % 4 / 2 + place % 2 * 8;
}

// (bits & mask) ^ flip. GCC would copy a constant each time, to have a register to overwrite.
JAXQ_INLINE Words mask_and_flip(Words bits, uint32_t mask, uint32_t flip) {
#if defined(__AVX512F__)
  if (~mask) {
    asm("vpternlogd $0x6a, %2, %1, %0" : "+v"(bits) : "v"(Words{} + mask), "v"(Words{} + flip));
    return bits;
  }
#endif
  return (bits & mask) ^ flip;
}

template <class ItsDecoder>
class Quads {
 public:
  using Decoder = ItsDecoder;
  static constexpr int kOffset = kByteOffset<Decoder>;

  // `table` is the matrix's, if the decoder takes one.
  JAXQ_INLINE explicit Quads(const float* table) {
    if constexpr (kLooksUp) {
      ByteLevels levels{{}, 0.5f};
      if constexpr (Decoder::kHasTable) {
        levels = to_byte_levels(table);
      } else {
        for (int i = 0; i < kTableLevels; ++i) {
          levels.values[i] =
              int8_t(Decoder::value(Decoder::field(uint32_t(i), 0, 0)) / levels.unit);
        }
      }
      for (size_t i = 0; i < sizeof table_; ++i) table_[i] = levels.values[i % 16] + kOffset;
      unit_ = levels.unit;
    }
  }

  // What a level of 1 is worth.
  JAXQ_INLINE float unit() const { return unit_; }

  // Calls keep(vector, stretch, t, quads) for all of a tile.
  template <class Keep>
  JAXQ_INLINE void read(const uint32_t* tile, Keep keep) const {
    if constexpr (std::is_same_v<Decoder, Ternary>) {
      read_ternary(tile, keep);
    } else {
      constexpr int kWordQuads = Decoder::kPairs / 2;
      const ByteLanes table = table_;
      JAXQ_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        for_each_word(Tag<Decoder>{}, tile, v * kLanes,
                      [&](int chunk, int t, Words words) JAXQ_INLINED {
                        JAXQ_UNROLL
                        for (int i = kWordQuads - 1; i >= 0; --i) {  // The last overwrites `words`.
                          keep(v, chunk * kWordQuads + i, t, quad(words, i, table));
                        }
                      });
      }
    }
  }

 private:
  static constexpr bool kLooksUp = Decoder::kHasTable || std::is_same_v<Decoder, E2m1>;

  JAXQ_INLINE static Words quad(Words words, int i, ByteLanes table) {
    constexpr uint32_t kCodes = ((1u << Decoder::kCodeBits) - 1) * kEachByte;
    Words fields = words >> Decoder::shift(2 * i);
    // Here a pair shares a byte, so its second code moves up by two bytes.
    if constexpr (Decoder::kHasTable) fields = blend(0xffff, fields, fields << 12);
    if constexpr (kLooksUp) return Words(look_up_bytes(table, ByteLanes(fields & kCodes)));
    return mask_and_flip(fields, kCodes, kOffset * kEachByte);  // The offset is the sign bit.
  }

  template <class Keep>
  JAXQ_INLINE static void read_ternary(const uint32_t* tile, Keep keep) {
    using Digits = TernaryDigits<kShortRun>;  // Such a run is a quad.
    Digits::Tile tiles[kTileVectors];
    Digits::read(tile, tiles);
    JAXQ_KEEP_LOOP
    for (int v = 0; v < kTileVectors; ++v) {
      JAXQ_UNROLL
      for (int run = 0; run < Digits::kRuns; ++run) {
        const Words first = Digits::digits(tiles[v], run, 0);
        const Words second = Digits::digits(tiles[v], run, 1);
        keep(v, run / kStretchQuads, run % kStretchQuads, first | second << 8);
      }
    }
  }

  ByteLanes table_{};
  float unit_ = 1;
};

// Calls visitor(quads) with a matrix's unpacker. Its levels must fit bytes.
template <class Visitor>
void visit_quads(const Operands& operands, Visitor visitor) {
  visit_decoder(operands.weights.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (!std::is_same_v<Decoder, Fp8>) visitor(Quads<Decoder>(operands.levels()));
  });
}

}  // namespace jaxq::cpu::JAXQ_ISA
