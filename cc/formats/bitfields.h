// What the formats share whose codes are bit fields of a word.
#pragma once

#include <cstdint>
#include <cstring>

#include "activations.h"
#include "portable.h"

namespace jaxq {

constexpr int kTileN = 16;  // Channels in a tile, in every format.

// (bits & mask) ^ flip. Left to itself nvcc spends an instruction on each constant.
JAXQ_INLINE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
#else
  return (bits & mask) ^ flip;
#endif
}

// Byte i of the result is the byte of (high, low) that nibble i of `selector`, 0 to 7, names.
JAXQ_INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
#endif
}

// Two codes as 16-bit floats: `bits * factor + addend` is exact in each half of the word.
struct AffinePair {
  uint32_t bits, factor, addend;
};

// A tile in ordinary memory, read at byte offsets. The GPU kernels have another for shared memory.
struct TileAt {
  const uint32_t* words;

  JAXQ_INLINE uint32_t byte(int at) const { return reinterpret_cast<const uint8_t*>(words)[at]; }
  JAXQ_INLINE uint32_t word(int at) const { return words[at / 4]; }
  JAXQ_INLINE void vector(uint32_t* four, int at) const {
#ifdef __CUDA_ARCH__
    const uint4 loaded = *reinterpret_cast<const uint4*>(words + at / 4);
    memcpy(four, &loaded, 16);
#else
    memcpy(four, words + at / 4, 16);
#endif
  }
};

// A tile's words are [vector][g: 8][t: 4][c: 2][r: 2], so lane 4g + t of a warp reads its mma
// A fragments with one 16-byte load per vector. A word holds channel 2g + r alone, in chunk
// 2 * vector + c of the tile's inputs. Its field (pair, half) is input 8 * pair + 2t + half of
// that chunk.
template <int kCodeBits, int kInputs>
struct BitFields {
  static constexpr int kBits = kCodeBits;
  static constexpr int kTileK = kInputs;
  static constexpr int kTileWords = kTileN * kTileK * kBits / 32;
  static constexpr int kVectors = kTileWords / 128;
  static constexpr int kPairs = 16 / kBits;  // In a word.
  static constexpr bool kHasZeros = true;    // Whether weights may have them.
  static constexpr int kChunkK = 8 * kPairs;
  static constexpr int kLaneWords = 4 * kVectors;
  static constexpr int kFieldOffset = 0;  // If not 0, fields are unsigned: the code plus this.
  static constexpr int kPairFactor = 1;   // If not 1, read_pairs gives the 16-bit floats.
  static_assert(kTileWords % 128 == 0, "each lane must read whole 16-byte vectors");

  // Neighbouring pairs lie a byte apart, so that one mask gives an 8-bit mma the codes of 16
  // consecutive inputs, in the same order whatever the format.
  JAXQ_INLINE static constexpr int shift(int pair, int half = 0) {
    return 16 * half + 8 * (pair % 2) + kBits * (pair / 2);
  }

  JAXQ_INLINE static constexpr int word_index(int channel, int k) {
    const int chunk = k / kChunkK, lane = channel / 2 * 4 + k % 8 / 2;
    return chunk / 2 * 128 + lane * 4 + chunk % 2 * 2 + channel % 2;
  }

  // One field, sign-extended. Signed and Unsigned are 32-bit integers, or SIMD vectors of them.
  template <class Signed = int32_t, class Unsigned>
  JAXQ_INLINE static constexpr Signed field(Unsigned word, int pair, int half) {
    return Signed(word << (32 - kBits - shift(pair, half))) >> (32 - kBits);
  }

  // A lane's words, [chunk][r].
  template <class Tile>
  JAXQ_INLINE static void read_lane(uint32_t* words, const Tile& tile, int lane) {
    for (int v = 0; v < kVectors; ++v) tile.vector(words + 4 * v, 512 * v + 16 * lane);
  }

  // The number that a field stands for.
  JAXQ_INLINE static float value(int field) { return float(field); }

 protected:
  // Drops two codes into the mantissas of `magic`, a pair of floats whose last place is worth 1.
  // Flipping the sign bit turns two's complement into an offset, which the addend removes.
  JAXQ_INLINE static AffinePair in_mantissa(uint32_t word, int pair, uint32_t magic, uint32_t one) {
    constexpr uint32_t kMask = ((1u << kBits) - 1) * 0x00010001u;
    const uint32_t offset = magic | 0x00010001u << (kBits - 1);
    return {mask_and_flip(word >> shift(pair), kMask, offset), one, offset | kSigns};
  }

  static constexpr uint32_t kSigns = 0x80008000, kBF16One = 0x3f803f80, kF16One = 0x3c003c00;
  static constexpr uint32_t kBF16Magic = 0x43004300;  // 128
  static constexpr uint32_t kF16Magic = 0x64006400;   // 1024
};

}  // namespace jaxq
