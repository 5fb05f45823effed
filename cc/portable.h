// What lets one header serve both the host and the device.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define JAXQ_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define JAXQ_INLINE __forceinline
#else
#define JAXQ_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define JAXQ_UNROLL _Pragma("unroll")
#elif defined(__GNUC__) && !defined(__CUDACC__)
#define JAXQ_UNROLL _Pragma("GCC unroll 32")
#else
#define JAXQ_UNROLL
#endif

namespace jaxq {

template <class T, class U>
JAXQ_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

// Carries a type to a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

}  // namespace jaxq
