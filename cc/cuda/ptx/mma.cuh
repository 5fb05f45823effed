// Warp-wide tensor-core products: d += a * b, for 16 rows of a, 8 columns of b, and 32 bytes of K.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jaxq::cuda {

using bf16 = __nv_bfloat16;
struct e4m3;
struct s4;

namespace ptx {

#define JAXQ_MMA(instruction, constraint)                                      \
  asm("mma.sync.aligned." instruction                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// B is the type of b's elements. Those of a are the same, but always signed.
template <class B, class Sum>
__device__ __forceinline__ void mma(Sum (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<B, bf16>) {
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

// sum + the dot product of four signed bytes of a with four bytes of b.
template <class B>
__device__ __forceinline__ int dp4a(uint32_t a, uint32_t b, int sum) {
  if constexpr (std::is_signed_v<B>) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  } else {
    asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  }
  return sum;
}

}  // namespace ptx
}  // namespace jaxq::cuda
