// Warp-wide tensor-core products: d += a * b, for 16 rows of a, 8 columns of b, and 32 bytes of K.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda {

using bf16 = __nv_bfloat16;
struct e4m3;
struct s4;

// The first architecture whose tensor cores take T.
template <class T>
constexpr int kFirstToMultiply = std::is_same_v<T, e4m3>   ? 89
                                 : std::is_same_v<T, bf16> ? 80
                                                           : 75;

namespace ptx {

// Turing's instructions take 16 bytes of K and, for integers, 8 rows.
template <class B, class Sum>
__device__ __forceinline__ void half_mma(Sum (&d)[4], uint32_t top, uint32_t bottom, uint32_t b) {
#define JAXQ_EIGHT_ROWS(instruction)                                     \
  for (int i = 0; i < 4; i += 2)                                         \
  asm("mma.sync.aligned." instruction " {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(d[i]), "+r"(d[i + 1])                                       \
      : "r"(i ? bottom : top), "r"(b))
  if constexpr (std::is_same_v<B, half>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(top), "r"(bottom), "r"(b));
  } else if constexpr (std::is_same_v<B, int8_t>) {
    JAXQ_EIGHT_ROWS("m8n8k16.row.col.s32.s8.s8.s32");
  } else if constexpr (std::is_same_v<B, uint8_t>) {
    JAXQ_EIGHT_ROWS("m8n8k16.row.col.s32.s8.u8.s32");
  } else {
    static_assert(std::is_same_v<B, s4>, "Turing's tensor cores do not take this type");
    JAXQ_EIGHT_ROWS("m8n8k32.row.col.s32.s4.s4.s32");
  }
#undef JAXQ_EIGHT_ROWS
}

#define JAXQ_MMA(instruction, constraint)                                      \
  asm("mma.sync.aligned." instruction                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// B is the type of b's elements. Those of a are the same, but always signed.
template <class B, class Sum>
__device__ __forceinline__ void mma(Sum (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kArchitecture == 75) {
    half_mma<B>(d, a[0], a[1], b0), half_mma<B>(d, a[2], a[3], b1);
  } else if constexpr (std::is_same_v<B, bf16>) {
    JAXQ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<B, half>) {
    JAXQ_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<B, e4m3>) {
    JAXQ_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (std::is_same_v<B, int8_t>) {
    JAXQ_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<B, uint8_t>) {
    JAXQ_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  } else {
    static_assert(std::is_same_v<B, s4>, "no tensor-core instruction takes this type");
    JAXQ_MMA("m16n8k64.row.col.s32.s4.s4.s32", "+r");
  }
}

#undef JAXQ_MMA

// sum + the dot product of four signed bytes with four more, or with four int16.
__device__ __forceinline__ int dot_product(uint32_t bytes, uint32_t others, int sum) {
  return __dp4a(int(bytes), int(others), sum);
}

__device__ __forceinline__ int dot_product(uint32_t bytes, uint2 shorts, int sum) {
  return __dp2a_hi(int(shorts.y), int(bytes), __dp2a_lo(int(shorts.x), int(bytes), sum));
}

}  // namespace ptx
}  // namespace jaxq::cuda
