// The functions that join the two halves of a gated layer.
#pragma once

#include "fusion.h"

namespace jaxq::cuda {

__device__ __forceinline__ float times_sigmoid(float x, float slope) {
  return __fdividef(x, 1 + __expf(-slope * x));
}

// firsts = gate(firsts) * seconds. The choice of gate is made once, outside the loops.
template <int kCount>
__device__ __forceinline__ void apply_gate(Gate gate, float (&firsts)[kCount],
                                           const float (&seconds)[kCount]) {
  auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) firsts[i] = function(firsts[i]) * seconds[i];
  };
  if (gate == Gate::kGelu) {
    each([](float x) { return 0.5f * x * erfcf(-0.70710678f * x); });
  } else if (gate != Gate::kNone) {
    // Both SiLU and GELU's tanh form are x times a sigmoid.
    each([&](float x) {
      return times_sigmoid(x, gate == Gate::kSilu ? 1 : fmaf(0.07135481f, x * x, 1.59576912f));
    });
  }
}

}  // namespace jaxq::cuda
