// Conversions between float types, and from codes to tensor-core operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "problem.h"

namespace jaxq::cuda {

using bf16 = __nv_bfloat16;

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

// The last step of every matmul. Not fused, so that a bias added afterwards gives the same bits.
__device__ __forceinline__ float scale_and_bias(float sum, float scale, float bias) {
  return __fadd_rn(__fmul_rn(sum, scale), bias);
}

// Two of a word's codes, exactly, as 16-bit floats.
template <class Format, class T>
__device__ __forceinline__ uint32_t decode_pair(uint32_t word, int pair) {
  const AffinePair affine =
      std::is_same_v<T, half> ? Format::f16_pair(word, pair) : Format::bf16_pair(word, pair);
  return bit_cast<uint32_t>(__hfma2(bit_cast<Pair<T>>(affine.bits), bit_cast<Pair<T>>(affine.factor),
                                    bit_cast<Pair<T>>(affine.addend)));
}

// The mma A operand for inputs [16 * step, 16 * step + 16) of a tile, from a lane's words.
template <class Format, class T>
__device__ __forceinline__ void decode_fragment(uint32_t (&a)[4], const uint32_t* words, int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int pair = 2 * step + i / 2;
    a[i] = decode_pair<Format, T>(words[pair / Format::kPairs * 2 + i % 2], pair % Format::kPairs);
  }
}

}  // namespace jaxq::cuda
