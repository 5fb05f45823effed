// Where rows lie in shared memory, so that ldmatrix finds any eight in different banks.
#pragma once

#include <cstdint>

#include "portable.h"

namespace jaxq::cuda {

// Each row has its 16-byte vectors in an order of its own. Padding the rows would serve ldmatrix
// too, but cp.async reads sectors twice when source and target differ in their alignment.
//
// The row's length is a power of two from 64 on, and the first row is aligned to 128 bytes.
template <int kRowBytes>
struct Swizzle {
  JAXQ_INLINE static constexpr uint32_t offset(uint32_t row, uint32_t byte) {
    return row * kRowBytes + (byte ^ (kRowBytes < 128 ? row % 8 / 2 : row % 8) * 16);
  }

  // The address that is `rows` and `bytes` further on. The additions must not carry, except from
  // multiples of 8 rows and of 128 bytes.
  JAXQ_INLINE static constexpr uint32_t move(uint32_t address, uint32_t rows, uint32_t bytes) {
    const uint32_t distance = offset(rows, bytes);
    return (address ^ distance % 128) + distance / 128 * 128;
  }
};

}  // namespace jaxq::cuda
