// What becomes of the dot products of a region's codes.
//
// Integer sums are exact: in int32 within a region, and in float64 from one to the next. Groups are
// scaled one by one in the order of K, so a token's bits depend on neither batch nor instruction.
#pragma once

#include "cpu/dot/rows.h"

namespace jaxq::cpu::JAXQ_ISA {

static_assert(int64_t{kDepth} * 32768 * 128 <= INT32_MAX, "a region's sums must fit int32");

using Doubles = double __attribute__((vector_size(4 * kLanes)));

struct TwoDoubles {
  Doubles low, high;
};

// Of Ints or Floats. GCC makes a mess of arithmetic on vectors that are wider than a register.
template <class Vector>
JAXQ_INLINE TwoDoubles to_doubles(Vector values) {
  using Wide = double __attribute__((vector_size(8 * kLanes)));
  const Wide wide = __builtin_convertvector(values, Wide);
  return load<TwoDoubles>(&wide);
}

// Scales the dots of one group, for a vector of channels.
template <class Instruction, bool kZeros>
class GroupScaler {
  using Code = typename Instruction::Code;

 public:
  JAXQ_INLINE GroupScaler(Floats scales, Floats zeros) : scales_(scales), zeros_(zeros) {}

  // total += dots * both scales. Dots of bytes have started from TokenGroup::start.
  JAXQ_INLINE void add(Floats& total, typename Instruction::Dots dots, const TokenGroup& x) const {
    if constexpr (std::is_integral_v<Code>) {
      total = multiply_add(scaled(dots, x), broadcast(x.scale), total);
    } else {
      total = multiply_add(dots, scales_, total);
    }
  }

 private:
  JAXQ_INLINE Floats scaled(Ints dots, const TokenGroup& x) const {
    // A scale has at most 11 bits, so its product with the bias is exact, and all ways agree.
    if (sizeof(Code) == 1 && !kZeros)
      return multiply_add(Floats(dots), scales_, scales_ * -kDotBias);
    Floats exact =
        sizeof(Code) == 1 ? Floats(dots) - kDotBias : __builtin_convertvector(dots, Floats);
    if (kZeros) exact = multiply_add(-zeros_, broadcast(x.code_sum), exact);
    return exact * scales_;
  }

  const Floats scales_, zeros_;
};

// sums[kLanes] += a token's dots with weights that have no groups. `zeros` may be null.
JAXQ_INLINE void add_exactly(double* sums, Ints dots, const TokenGroup& x, const Floats* zeros) {
  TwoDoubles exact = to_doubles(dots);
  if (zeros) {
    exact.low -= to_doubles(*zeros).low * double{x.code_sum};
    exact.high -= to_doubles(*zeros).high * double{x.code_sum};
  }
  store(sums, load<Doubles>(sums) + exact.low);
  store(sums + kLanes / 2, load<Doubles>(sums + kLanes / 2) + exact.high);
}

}  // namespace jaxq::cpu::JAXQ_ISA
