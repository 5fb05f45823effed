// The packing that all tiled formats build on: codes as bit fields, in the order of an mma.
#pragma once

#include <cstdint>
#include <cstring>

#include "activations.h"
#include "formats/bits.h"

namespace jaxq {

constexpr int kTileN = 16;  // Channels in a tile, in every format.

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
//
// A decoder derives from this, and says how fields become numbers. It may replace any member.
template <int kFieldBits, int kInputs, int kUsedBits = kFieldBits>
struct BitFields {
  static constexpr int kBits = kFieldBits;
  static constexpr int kCodeBits = kUsedBits;  // The low bits of a field, which hold its code.
  static constexpr int kTileK = kInputs;
  static constexpr int kTileWords = kTileN * kTileK * kCodeBits / 32;
  static constexpr int kLaneWords = kTileN * kTileK * kBits / 32 / 32;
  static constexpr int kVectors = kLaneWords / 4;
  static constexpr int kPairs = 16 / kBits;  // In a word.
  static constexpr int kChunkK = 8 * kPairs;
  static_assert(kLaneWords % 4 == 0, "each lane must hold whole 16-byte vectors");

  static constexpr bool kIsInteger = true;  // Whether a field is its code, in two's complement.
  static constexpr bool kHasZeros = true;   // Whether weights may have them.
  static constexpr bool kHasTable = false;  // Whether a code indexes levels that the call brings.
  static constexpr int kScaleBytes = 2;     // Of a group's scale.
  // If not, GEMMs have no loop of their own for weights without groups, and compile sooner.
  static constexpr bool kOftenPerChannel = kCodeBits == 8;
  // The quantized activations that have CUDA kernels of their own.
  static constexpr Activations kPartners[1] = {Activations::kFloat};

  static constexpr int kFieldOffset = 0;  // If not 0, fields are unsigned: the code plus this.
  // Whether read_pairs gives a whole tile's 16-bit floats at once, times kPairFactor.
  static constexpr bool kDecodesTiles = false;
  static constexpr int kPairFactor = 1;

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
    return Signed(word << (32 - kCodeBits - shift(pair, half))) >> (32 - kCodeBits);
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
  //
  // The codes land `place` bits up, which the factor undoes. So fields that fit in a mantissa
  // together can share one shift.
  JAXQ_INLINE static AffinePair in_bf16(uint32_t word, int pair, int place = 0) {
    return in_mantissa(word >> (shift(pair) - place), place, kBF16Magic, kBF16One, 7);
  }

  JAXQ_INLINE static AffinePair in_f16(uint32_t word, int pair, int place = 0) {
    return in_mantissa(word >> (shift(pair) - place), place, kF16Magic, kF16One, 10);
  }

  static constexpr uint32_t kSigns = 0x80008000, kBF16One = 0x3f803f80, kF16One = 0x3c003c00;
  static constexpr uint32_t kBF16Magic = 0x43004300;  // 128
  static constexpr uint32_t kF16Magic = 0x64006400;   // 1024

 private:
  JAXQ_INLINE static AffinePair in_mantissa(uint32_t codes, int place, uint32_t magic, uint32_t one,
                                            int mantissa_bits) {
    constexpr uint32_t kBoth = 0x00010001, kMask = ((1u << kCodeBits) - 1) * kBoth;
    const uint32_t offset = magic | kBoth << (place + kCodeBits - 1);
    const uint32_t lower = (kBoth << mantissa_bits) * place;
    return {mask_and_flip(codes, kMask << place, offset), one - lower, (offset - lower) | kSigns};
  }
};

}  // namespace jaxq
