// Moves lanes about, and looks them up in tables.
#pragma once

#include "cpu/simd.h"

namespace jaxq::cpu::JAXQ_ISA {

// Lane i of the result is lane kFrom[i] of a and b laid end to end.
template <size_t... kFrom, class Vector>
JAXQ_INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kFrom...});
#endif
}

// The even lanes of a and b in turn, or their odd lanes.
template <int kOdd, size_t... kLane>
JAXQ_INLINE WordPairs interleave(WordPairs a, WordPairs b, std::index_sequence<kLane...>) {
  return shuffle<(kLane / 2 * 2 + kOdd + kLane % 2 * (kLanes / 2))...>(a, b);
}

// The even blocks of 16 bytes of a and then of b, or their odd blocks.
template <int kOdd, size_t... kLane>
JAXQ_INLINE WordPairs every_other_block(WordPairs a, WordPairs b, std::index_sequence<kLane...>) {
  return shuffle<(kLane / 2 * 4 + 2 * kOdd + kLane % 2)...>(a, b);
}

// The first of every pair, and then the second of every pair.
template <size_t... kLane>
JAXQ_INLINE ShortPairs unzip(ShortPairs pairs, std::index_sequence<kLane...>) {
  return shuffle<2 * kLane..., (2 * kLane + 1)...>(pairs, pairs);
}

// Transposes a square matrix of 64-bit elements.
template <int kSize = 1>
JAXQ_INLINE void transpose(WordPairs (&rows)[kLanes / 2]) {
  if constexpr (kSize < kLanes / 2) {
    constexpr std::make_index_sequence<kLanes / 2> kEachPair{};
    JAXQ_UNROLL
    for (int row = 0; row < kLanes / 2; ++row) {
      if (row & kSize) continue;
      const WordPairs a = rows[row], b = rows[row + kSize];
      if constexpr (kSize == 1) {
        rows[row] = interleave<0>(a, b, kEachPair), rows[row + 1] = interleave<1>(a, b, kEachPair);
      } else {
        rows[row] = every_other_block<0>(a, b, kEachPair);
        rows[row + kSize] = every_other_block<1>(a, b, kEachPair);
      }
    }
    transpose<2 * kSize>(rows);
  }
}

// The lanes of a and b in turn, from the first and from the second half of each 16 bytes.
template <class Vector>
struct Zipped {
  JAXQ_INLINE Zipped(Vector a, Vector b)
      : halves{zip<0>(a, b, std::make_index_sequence<kCount>{}),
               zip<1>(a, b, std::make_index_sequence<kCount>{})} {}

  Vector halves[2];

 private:
  static constexpr size_t kCount = sizeof(Vector) / sizeof(Vector{}[0]);
  static constexpr size_t kBlock = kCount * 16 / sizeof(Vector);

  template <int kHalf, size_t... kLane>
  JAXQ_INLINE static Vector zip(Vector a, Vector b, std::index_sequence<kLane...>) {
    return shuffle<(kLane / kBlock * kBlock + (kHalf * kBlock + kLane % kBlock) / 2 +
                    kLane % 2 * kCount)...>(a, b);
  }
};

// Combines neighbouring lanes: a's give the first half of the result, and b's the second.
template <class Vector, class Combine, size_t... kLane>
JAXQ_INLINE Vector fold_pairs(Vector a, Vector b, Combine combine, std::index_sequence<kLane...>) {
  return combine(shuffle<2 * kLane...>(a, b), shuffle<(2 * kLane + 1)...>(a, b));
}

// Lane i of the result combines all the lanes of vectors[i], which are used up.
template <int kCount = kLanes, class Vector, class Combine>
JAXQ_INLINE Vector fold_each(Vector (&vectors)[kLanes], Combine combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    JAXQ_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      vectors[i] = fold_pairs(vectors[2 * i], vectors[2 * i + 1], combine, kEachLane);
    }
    return fold_each<kCount / 2>(vectors, combine);
  }
}

template <int kDistance, class Vector, size_t... kLane>
JAXQ_INLINE Vector swap_lanes(Vector vector, std::index_sequence<kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(vector, vector);
}

// Every lane of the result combines all the lanes.
template <int kDistance = kLanes / 2, class Vector, class Combine>
JAXQ_INLINE Vector fold(Vector vector, Combine combine) {
  if constexpr (kDistance == 0) {
    return vector;
  } else {
    return fold<kDistance / 2>(combine(vector, swap_lanes<kDistance>(vector, kEachLane)), combine);
  }
}

// Indices are below 16, and `table` repeats its 16 bytes.
JAXQ_INLINE ByteLanes look_up_bytes(ByteLanes table, ByteLanes indices) {
#if defined(__AVX512F__)
  return ByteLanes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return ByteLanes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
  return ByteLanes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  for (size_t i = 0; i < sizeof indices; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}

// The best way to use a table of 16 floats: a byte at a time, or else whole.
#if (defined(__AVX2__) && !defined(__AVX512F__)) || defined(__aarch64__)
#define JAXQ_LOOKS_UP_BYTES 1
#else
#define JAXQ_LOOKS_UP_BYTES 0

// Only the low four bits of an index count.
JAXQ_INLINE Floats look_up_floats(const float* table, Words indices) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(indices), load<Floats>(table));
#else
  indices &= 15;
  return Floats{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

#endif

}  // namespace jaxq::cpu::JAXQ_ISA
