// Functions of float32 vectors, each good to a few parts in 10^7. All pass NaN on.
#pragma once

#include "cpu/simd.h"
#include "fusion.h"

namespace jaxq::cpu::JAXQ_ISA {

// first + x * (second + x * ...)
template <class... Others>
JAXQ_INLINE Floats polynomial(Floats x, float first, Others... others) {
  if constexpr (sizeof...(others) == 0) {
    return broadcast(first);
  } else {
    return multiply_add(polynomial(x, others...), x, broadcast(first));
  }
}

// It is 0 below -87, and infinite above 88.
JAXQ_INLINE Floats exp(Floats x) {
  // x = n ln 2 + rest. The sum rounds n, and leaves n plus the exponent's bias in its lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLn2 = 0x1.62e4p-1f, kRestOfLn2 = 0x1.7f7d1cp-20f;
  const Floats rounded = multiply_add(x, broadcast(0x1.715476p0f), broadcast(kRounder));
  const Floats n = rounded - kRounder;
  const Floats rest = multiply_add(n, broadcast(-kRestOfLn2), multiply_add(n, broadcast(-kLn2), x));
  const Floats series = polynomial(rest, 1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f);
  const Floats result = series * Floats(Words(rounded) << 23);
  return x < -87 ? Floats{} : x > 88 ? broadcast(__builtin_inff()) : result;
}

JAXQ_INLINE Floats tanh(Floats x) {
  const Floats series = x * polynomial(x * x, 1, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f);
  return x * x < 0.1f ? series : 1 - 2 / (exp(2 * x) + 1);
}

// The normal distribution's, by Abramowitz and Stegun's formula 26.2.17. Its error is absolute.
JAXQ_INLINE Floats cumulative_normal(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * max(x, -x));
  const Floats tail =
      0.39894228f * exp(-0.5f * x * x) * t *
      polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  return x < 0 ? tail : 1 - tail;
}

JAXQ_INLINE Floats activate(Gate gate, Floats x) {
  if (gate == Gate::kGelu) return x * cumulative_normal(x);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  const Floats logit = gate == Gate::kSilu ? x : 1.5957691f * x * (1 + 0.044715f * x * x);
  return x / (1 + exp(-logit));
}

}  // namespace jaxq::cpu::JAXQ_ISA
