// Warp-wide tensor-core products: d += a * b, where a has 16 rows and b has 8 columns.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jaxq::cuda::ptx {

#define JAXQ_MMA(instruction, constraint)                                                    \
  asm("mma.sync.aligned." instruction                                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<T, half>) {
    JAXQ_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    JAXQ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

#undef JAXQ_MMA

}  // namespace jaxq::cuda::ptx
