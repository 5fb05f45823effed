// The instructions that sum several products in each lane. A kernel is a template over one.
//
//   Code             a weight or an input: four bytes, or two of 16 bits, fill a lane
//   Dots             a vector of sums
//   kUnsigned        whether weights keep their offset, which TokenGroup::start makes up for
//   add(dots, w, x)  dots += the products in each lane
#pragma once

#include "cpu/simd.h"

namespace jaxq::cpu::JAXQ_ISA {

struct Bfloat16 {
  uint16_t bits;
};

template <class ItsCode, class ItsDots = Ints>
struct InstructionOn {
  using Code = ItsCode;
  using Dots = ItsDots;
  static constexpr int kStepK = 4 / sizeof(Code);  // The inputs in a lane.
  static constexpr bool kUnsigned = false;
  static constexpr bool kSumsInShorts = false;  // If so, `widen` must come before they overflow.
  static constexpr bool kTakesTwoTokens = false;
  static constexpr int kPassTokens = kRegisters == 32 ? 6 : 2;  // Their sums fit the registers.
};

// How many pairs of products int16 holds: weights are below twice their offset, and |x| <= 128.
JAXQ_INLINE constexpr int steps_in_shorts(int offset) {
  return min(32, 32768 / (2 * (2 * offset) * 128));
}

// sums = instruction(a, b), where `a` may name the old sums as in_place.
// GCC copies an intrinsic's sums from register to register, and then spills them.
#define JAXQ_IN_PLACE(instruction, sums, a, b)                        \
  do {                                                                \
    auto in_place = sums;                                             \
    asm(instruction " %2, %1, %0" : "+v"(in_place) : "v"(a), "v"(b)); \
    sums = in_place;                                                  \
  } while (false)

#if defined(__AVX512VNNI__)
#define JAXQ_VNNI ""
#elif defined(__AVXVNNI__)
#define JAXQ_VNNI "%{vex%} "
#endif

// a[2i] * b[2i] + a[2i + 1] * b[2i + 1] in lane i.
JAXQ_INLINE Ints dot_pairs(ShortPairs a, ShortPairs b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  const Ints low = (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16);
  return low + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

struct ShortDot : InstructionOn<int16_t> {
  static constexpr const char* kName = "16-bit";

  JAXQ_INLINE static void add(Ints& dots, Words w, Words x) {
#if defined(JAXQ_VNNI)
    JAXQ_IN_PLACE(JAXQ_VNNI "vpdpwssd", dots, w, x);
#elif defined(__AVX2__)
    JAXQ_IN_PLACE("vpaddd", dots, in_place, dot_pairs(ShortPairs(w), ShortPairs(x)));
#else
    dots += dot_pairs(ShortPairs(w), ShortPairs(x));
#endif
  }
};

#if defined(JAXQ_VNNI)

struct ByteDot : InstructionOn<int8_t> {
  static constexpr const char* kName = "vpdpbusd";
  static constexpr bool kUnsigned = true;
  static constexpr int kPassTokens = kRegisters == 32 ? 6 : 3;  // No product needs a register.

  JAXQ_INLINE static void add(Ints& dots, Words w, Words x) {
    JAXQ_IN_PLACE(JAXQ_VNNI "vpdpbusd", dots, w, x);
  }
};

#elif defined(__AVX2__)

// It sums two products in 16 bits, and saturates if weights reach 128.
struct ByteDot : InstructionOn<int8_t> {
  static constexpr const char* kName = "pmaddubsw";
  static constexpr bool kUnsigned = true, kSumsInShorts = true;

  JAXQ_INLINE static void add(Ints& shorts, Words w, Words x) {
#if defined(__AVX512F__)
    JAXQ_IN_PLACE("vpaddw", shorts, in_place, _mm512_maddubs_epi16(__m512i(w), __m512i(x)));
#else
    JAXQ_IN_PLACE("vpaddw", shorts, in_place, _mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#endif
  }

  JAXQ_INLINE static Ints widen(Ints shorts) {
    return dot_pairs(ShortPairs(shorts), ShortPairs{} + 1);
  }
};

#elif defined(__ARM_FEATURE_DOTPROD)

struct ByteDot : InstructionOn<int8_t> {
  static constexpr const char* kName = "sdot";

  JAXQ_INLINE static void add(Ints& dots, Words w, Words x) {
    dots = vdotq_s32(dots, int8x16_t(w), int8x16_t(x));
  }
};

#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)

struct MatrixDot : ByteDot {
  static constexpr const char* kName = "smmla";
  static constexpr bool kTakesTwoTokens = true;

  // Two tokens times two channels, over eight inputs.
  JAXQ_INLINE static void add_two(Ints& dots, Words w, Words x) {
    dots = vmmlaq_s32(dots, int8x16_t(x), int8x16_t(w));
  }
};

#endif

// Instruction::add, with the inputs of one step in every lane.
template <class Instruction>
JAXQ_INLINE void add_step(Ints& dots, Words w, const void* x) {
#if defined(__AVX512VNNI__)
  if constexpr (std::is_same_v<Instruction, ByteDot>) {
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(dots)
        : "v"(w), "m"(*static_cast<const char (*)[4]>(x)));
    return;
  }
#endif
  Instruction::add(dots, w, load<uint32_t>(x) + Words{});
}

#if defined(__AVX512BF16__)

struct Bfloat16Dot : InstructionOn<Bfloat16, Floats> {
  static constexpr const char* kName = "vdpbf16ps";

  JAXQ_INLINE static void add(Floats& dots, Words w, Words x) {
    JAXQ_IN_PLACE("vdpbf16ps", dots, w, x);
  }
};

#endif

}  // namespace jaxq::cpu::JAXQ_ISA
