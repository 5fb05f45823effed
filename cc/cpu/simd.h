// Vectors of the width that this translation unit is compiled for.
//
// The linker keeps one copy of an inline function, whatever flags each copy was compiled with. So
// the kernels live in a namespace per instruction set, and from outside it they call only
// JAXQ_INLINE functions and memcpy: not even std::min.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "portable.h"

// Arrays of vectors stay in registers only if the loops over them have JAXQ_UNROLL. This is for
// the loops around those, whose copies would cost build time and gain nothing.
#define JAXQ_KEEP_LOOP _Pragma("GCC unroll 1")
// For a lambda whose arguments must become constants.
#define JAXQ_INLINED __attribute__((always_inline))
// Gives a microkernel the registers to itself.
#define JAXQ_NOINLINE __attribute__((noinline))

namespace jaxq::cpu::JAXQ_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using UnsignedBytes = uint8_t __attribute__((vector_size(kLanes)));
using SignedShorts = int16_t __attribute__((vector_size(2 * kLanes)));
using ShortPairs = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedPairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using HalfOfWords = uint32_t __attribute__((vector_size(2 * kLanes)));
using WordPairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using ByteLanes = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr std::make_index_sequence<kLanes> kEachLane{};

template <class T>
JAXQ_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

// Of two numbers, or lane by lane.
template <class T>
JAXQ_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class Vector>
JAXQ_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
JAXQ_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Hides where a pointer came from, so that constant offsets from it stay constants. Otherwise GCC
// hoists each of them out of the loop, into more registers than there are.
template <class T>
JAXQ_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

JAXQ_INLINE Floats broadcast(float value) { return value - Floats{}; }

// a * b + c, with one rounding where the hardware offers it.
JAXQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The same for one number, with the rounding of a lane.
JAXQ_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the sum's own register. Free to choose, GCC moves sums about and then spills
// some of them rather than a constant, which costs up to 30% where there are only 16 registers.
JAXQ_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
  Floats in_place = sum;
  asm("vfmadd231ps %2, %1, %0" : "+x"(in_place) : "x"(a), "x"(b));
  sum = in_place;
#else
  sum = multiply_add(a, b, sum);
#endif
}

// The upper 16 bits of each product.
JAXQ_INLINE UnsignedPairs multiply_high(UnsignedPairs a, UnsignedPairs b) {
#if defined(__AVX512F__)
  return UnsignedPairs(_mm512_mulhi_epu16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return UnsignedPairs(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return UnsignedPairs(_mm_mulhi_epu16(__m128i(a), __m128i(b)));
#else
  const Words low = (Words(a) & 0xffff) * (Words(b) & 0xffff) >> 16;
  return UnsignedPairs(low | ((Words(a) >> 16) * (Words(b) >> 16) & 0xffff0000));
#endif
}

// sums[row][first + column] += scalars[row * stride] * vectors[column]
template <int kRows, int kColumns, int kAllColumns>
JAXQ_INLINE void add_outer_product(const float* scalars, int stride,
                                   const Floats (&vectors)[kColumns],
                                   Floats (&sums)[kRows][kAllColumns], int first = 0) {
  JAXQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Floats scalar = broadcast(scalars[row * stride]);
    JAXQ_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      add_product(sums[row][first + column], scalar, vectors[column]);
    }
  }
}

// Calls body(std::integral_constant<int, count>), for a count from 1 to kMax.
template <int kMax, class Body>
JAXQ_INLINE void with_constant(int count, Body&& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Splits the tokens into passes of at most kMax, and calls body(first token, constant count).
// The passes are of even size, since one with a single token would leave most units idle.
template <int kMax, class Body>
JAXQ_INLINE void for_each_pass(int tokens, Body&& body) {
  for (int first = 0, passes = ceil_div(tokens, kMax); passes > 0; --passes) {
    const int count = (tokens - first) / passes;
    with_constant<kMax>(count, [&](auto constant) { body(first, constant); });
    first += count;
  }
}

}  // namespace jaxq::cpu::JAXQ_ISA
