// Conversions between float types.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/ptx/mma.cuh"
#include "problem.h"

namespace jaxq::cuda {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two ones of a 16-bit float type.
template <class T>
constexpr uint32_t kOnes = std::is_same_v<T, half> ? 0x3c003c00 : 0x3f803f80;

__device__ __forceinline__ float2 unpack_halves(uint32_t bits) {
  return __half22float2(bit_cast<half2>(bits));
}

template <class T>
__device__ __forceinline__ Pair<T> narrow(float2 pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __float22half2_rn(pair);
  } else {
    return __float22bfloat162_rn(pair);
  }
}

// An element whose type is known only at run time. Loading is apart from converting, so that a
// kernel can do other work while the load is in flight.
__device__ __forceinline__ uint32_t load_bits(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return static_cast<const uint32_t*>(array)[index];
  return static_cast<const uint16_t*>(array)[index];
}

__device__ __forceinline__ float to_float(uint32_t bits, DType dtype) {
  if (dtype == DType::kF16) return __half2float(__ushort_as_half(uint16_t(bits)));
  return __uint_as_float(dtype == DType::kBF16 ? bits << 16 : bits);
}

__device__ __forceinline__ void store_float(void* array, DType dtype, int64_t index, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(array)[index] = value;
  } else if (dtype == DType::kF16) {
    static_cast<half*>(array)[index] = __float2half(value);
  } else {
    static_cast<bf16*>(array)[index] = __float2bfloat16(value);
  }
}

// Two results of a 16-bit type.
__device__ __forceinline__ uint32_t narrow_pair(float2 values, DType dtype) {
  const auto halves = bit_cast<uint32_t>(narrow<half>(values));
  return dtype == DType::kF16 ? halves : bit_cast<uint32_t>(narrow<bf16>(values));
}

// Four aligned elements.
__device__ __forceinline__ void store_floats(void* array, DType dtype, int64_t index,
                                             float4 values) {
  if (dtype == DType::kF32) {
    static_cast<float4*>(array)[index >> 2] = values;
  } else {
    static_cast<uint2*>(array)[index >> 2] = {narrow_pair({values.x, values.y}, dtype),
                                              narrow_pair({values.z, values.w}, dtype)};
  }
}

// Eight aligned elements in flight.
class EightFloats {
 public:
  EightFloats() = default;
  __device__ EightFloats(const void* array, DType dtype, int64_t index) {
    const auto* source =
        static_cast<const uint4*>(array) + (index >> (dtype == DType::kF32 ? 2 : 3));
    auto* vectors = reinterpret_cast<uint4*>(words_);
    vectors[0] = source[0];
    if (dtype == DType::kF32) vectors[1] = source[1];
  }

  __device__ void unpack(float (&values)[8], DType dtype) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = to_float(dtype == DType::kF32 ? words_[i] : words_[i / 2] >> 16 * (i % 2), dtype);
    }
  }

 private:
  alignas(16) uint32_t words_[8] = {};
};

}  // namespace jaxq::cuda
