// Loads and stores arrays of any DType as float32 vectors. Integers are only loaded.
// Narrowing rounds to nearest even and keeps NaN. Nothing depends on flush-to-zero modes.
#pragma once

#include "cpu/simd.h"
#include "problem.h"

namespace jaxq::cpu::JAXQ_ISA {

JAXQ_INLINE Words select(Ints mask, Words if_set, Words if_clear) {
  return (Words(mask) & if_set) | (~Words(mask) & if_clear);
}

// GCC's own widening goes by halves, or lane by lane.
JAXQ_INLINE Shorts widen(UnsignedBytes values) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepu8_epi16(__m128i(values)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(&values))));
#else
  return __builtin_convertvector(values, Shorts);
#endif
}

JAXQ_INLINE Words widen(Shorts values) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(values)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(values)));
#else
  return __builtin_convertvector(values, Words);
#endif
}

JAXQ_INLINE Floats from_bf16(Shorts values) { return Floats(widen(values) << 16); }

JAXQ_INLINE Shorts to_bf16(Floats values) {
  const Words bits = Words(values);
  const Words rounded = bits + 0x7fff + (bits >> 16 & 1), quiet_nan = bits | 0x00400000;
  return __builtin_convertvector(select(values != values, quiet_nan, rounded) >> 16, Shorts);
}

// The difference between float32's and float16's exponent biases, in float32's exponent field.
constexpr uint32_t kRebias = (127 - 15) << 23;

JAXQ_INLINE Floats from_f16(Shorts values) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(values));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(values));
#else
  const Words bits = widen(values);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Words normal = Words(magnitude << 13) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = select(magnitude < 0x0400, subnormal, normal);
  return Floats(select(magnitude < 0x7c00, finite, normal + kRebias) | (bits & 0x8000) << 16);
#endif
}

JAXQ_INLINE Shorts to_f16(Floats values) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && defined(__F16C__)
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Words normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, as a subnormal's is, so the addition does the rounding.
  const Words subnormal = Words(magnitude + 0.5f) & 0xffff;
  const Words finite = select(magnitude < 0x1p-14f, subnormal, normal);
  const Words infinite_or_nan = (Words(values != values) & 0x0200) | 0x7c00;
  const Words half = select(magnitude < 0x1p16f, finite, infinite_or_nan);
  return __builtin_convertvector(half | (Words(values) >> 16 & 0x8000), Shorts);
#endif
}

// Rounds to the nearest e4m3 value. No magnitude may round to more than 448.
JAXQ_INLINE Floats round_to_e4m3(Floats values) {
  const Floats binade = max(Floats(Words(values) & 0x7f800000), broadcast(0x1p-6f));
  const Floats rounder = binade * 0x1.8p20f;  // Its last place is worth an eighth of the binade.
  return (values + rounder) - rounder;
}

// For magnitudes below 2^22.
JAXQ_INLINE Floats round_to_integer(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

JAXQ_INLINE Floats round_to(DType dtype, Floats values) {
  if (dtype == DType::kF32) return values;
  return dtype == DType::kBF16 ? from_bf16(to_bf16(values)) : from_f16(to_f16(values));
}

// Rounds to the nearest int16. Unlike a cast, it is defined for NaN, though meaningless.
JAXQ_INLINE Ints round_to_int16(Floats values) {
  return Ints(Words(values + 0x1.8p23f) << 16) >> 16;
}

// To int8 or int16, which must hold the values.
template <class Lane>
JAXQ_INLINE auto narrow(Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)),
                                         _mm256_extracti128_si256(__m256i(values), 1));
  if constexpr (sizeof(Lane) == 2) {
    return SignedShorts(shorts);
  } else {
    const __m128i bytes = _mm_packs_epi16(shorts, shorts);
    return load<Bytes>(&bytes);
  }
#else
  return __builtin_convertvector(values,
                                 std::conditional_t<sizeof(Lane) == 2, SignedShorts, Bytes>);
#endif
}

template <class Narrow>
JAXQ_INLINE Floats from_integers(Narrow values) {
  return __builtin_convertvector(__builtin_convertvector(values, Ints), Floats);
}

JAXQ_INLINE Floats load_floats(const void* from, DType dtype) {
  if (dtype == DType::kF32) return load<Floats>(from);
  if (dtype == DType::kBF16) return from_bf16(load<Shorts>(from));
  if (dtype == DType::kF16) return from_f16(load<Shorts>(from));
  if (dtype == DType::kS16) return from_integers(load<SignedShorts>(from));
  return from_integers(__builtin_convertvector(load<Bytes>(from), SignedShorts));
}

JAXQ_INLINE void store_floats(void* to, DType dtype, Floats values) {
  if (dtype == DType::kF32) return store(to, values);
  store(to, dtype == DType::kBF16 ? to_bf16(values) : to_f16(values));
}

// Calls visitor(std::integral_constant<DType, dtype>), so that a loop need not ask each time.
template <class Visitor>
JAXQ_INLINE void visit_dtype(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::kBF16:
      return visitor(std::integral_constant<DType, DType::kBF16>{});
    case DType::kF16:
      return visitor(std::integral_constant<DType, DType::kF16>{});
    case DType::kF32:
      return visitor(std::integral_constant<DType, DType::kF32>{});
    case DType::kS8:
      return visitor(std::integral_constant<DType, DType::kS8>{});
    case DType::kS16:
      return visitor(std::integral_constant<DType, DType::kS16>{});
  }
}

// Reads from array[index] on. Lanes from `count` on are zero, and their memory is not touched.
JAXQ_INLINE Floats load_up_to(const void* array, DType dtype, int64_t index, int count) {
  if (count <= 0) return Floats{};
  const char* from = static_cast<const char*>(array) + index * size_of(dtype);
  if (count >= kLanes) return load_floats(from, dtype);
  char padded[sizeof(Floats)] = {};
  std::memcpy(padded, from, count * size_of(dtype));
  return load_floats(padded, dtype);
}

// Writes at most `count` lanes, which must be positive, from array[index] on.
JAXQ_INLINE void store_up_to(void* array, DType dtype, int64_t index, int count, Floats values) {
  char* to = static_cast<char*>(array) + index * size_of(dtype);
  if (count >= kLanes) return store_floats(to, dtype, values);
  char padded[sizeof(Floats)];
  store_floats(padded, dtype, values);
  std::memcpy(to, padded, count * size_of(dtype));
}

// An e4m3's bits, moved to their places in a float16, are too small by the exponent biases.
constexpr float kE4m3OverF16 = 0x1p8f;

JAXQ_INLINE Floats from_e4m3(UnsignedBytes bytes) {
  const Shorts bits = widen(bytes);
  return from_f16((bits & 0x7f) << 7 | (bits & 0x80) << 8) * kE4m3OverF16;
}

// No magnitude may round to more than 448.
JAXQ_INLINE Bytes to_e4m3(Floats values) {
  const Words magnitude = widen(to_f16(round_to_e4m3(values) / kE4m3OverF16)) >> 7 & 0x7f;
  return narrow<int8_t>(Ints(magnitude) | (Ints(values) >> 31 & -128));
}

// Of kLanes channels in a group.
template <ScaleType kType>
JAXQ_INLINE Floats load_scales(const void* from) {
  if constexpr (kType == ScaleType::kF16) return from_f16(load<Shorts>(from));
  const Shorts bits = widen(load<UnsignedBytes>(from)) << 7;
  return kType == ScaleType::kE8m0 ? from_bf16(bits) : from_f16(bits) * kE4m3OverF16;
}

}  // namespace jaxq::cpu::JAXQ_ISA
