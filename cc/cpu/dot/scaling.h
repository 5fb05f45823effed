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

// total += a group's dots with a token, times their scales
template <bool kZeros, class Dots, class Row>
JAXQ_INLINE void add_scaled(Floats& total, Dots dots, const Row& x, int group, Floats scales,
                            Floats zeros) {
  if constexpr (std::is_same_v<Dots, Ints>) {
    Floats exact = __builtin_convertvector(dots, Floats);
    if (kZeros) exact = multiply_add(-zeros, broadcast(x.code_sums[group]), exact);
    total = multiply_add(exact * scales, broadcast(x.scales[group]), total);
  } else {
    total = multiply_add(dots, scales, total);
  }
}

// sums[kLanes] += a token's dots with weights that have no groups. `zeros` may be null.
template <class Row>
JAXQ_INLINE void add_exactly(double* sums, Ints dots, const Row& x, const Floats* zeros) {
  TwoDoubles exact = to_doubles(dots);
  if (zeros) {
    exact.low -= to_doubles(*zeros).low * double{x.code_sums[0]};
    exact.high -= to_doubles(*zeros).high * double{x.code_sums[0]};
  }
  store(sums, load<Doubles>(sums) + exact.low);
  store(sums + kLanes / 2, load<Doubles>(sums + kLanes / 2) + exact.high);
}

}  // namespace jaxq::cpu::JAXQ_ISA
