// The instructions that decoders are made of. Each is one instruction on a GPU.
#pragma once

#include <cstdint>

#include "portable.h"

namespace jaxq {

// (bits & mask) ^ flip. Left to itself nvcc spends an instruction on each constant.
JAXQ_INLINE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
#else
  return (bits & mask) ^ flip;
#endif
}

// The bits of `inside` under the mask, and those of `outside` elsewhere. Word may be a SIMD vector.
template <class Word>
JAXQ_INLINE Word blend(uint32_t mask, Word inside, Word outside) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(inside) : "r"(mask), "r"(outside));
  return inside;
#else
  return (inside & mask) | (outside & ~mask);
#endif
}

// Byte i of the result is the byte of (high, low) that nibble i of `selector`, 0 to 7, names.
// With 8 added to the nibble, it is eight copies of that byte's sign.
JAXQ_INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  // __byte_perm would spend another instruction on masking the selector.
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff;
    result |= (selector >> 4 * i & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
#endif
}

// Sixteen bytes in four registers.
struct ByteTable {
  uint32_t words[4];

  // The entries that the four nibbles in one half of `nibbles` name. A permute reaches only eight
  // bytes, so two look at both halves of the table, and a third chooses by each nibble's top bit.
  JAXQ_INLINE uint32_t look_up(uint32_t nibbles, int half) const {
    const uint32_t in_half = (nibbles & 0x77777777) >> 16 * half;
    const uint32_t which = mask_and_flip(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * half;
    return permute(permute(words[0], words[1], in_half), permute(words[2], words[3], in_half),
                   which);
  }
};

}  // namespace jaxq
