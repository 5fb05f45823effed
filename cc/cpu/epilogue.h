// The last step of every matmul kernel: scales, bias and the result's type.
#pragma once

#include "cpu/inputs.h"

namespace jaxq::cpu::JAXQ_ISA {

// sums(token, i) gives a token's sums for kLanes channels of the block, from its i-th on.
// The steps are not fused, so that a bias added afterwards gives the same bits.
template <class Sums>
JAXQ_NOINLINE void write_outputs(const Matmul& matmul, const Block& block, const Inputs& inputs,
                                 Sums sums) {
  const Weights& w = matmul.weights;
  for (int i = 0; i < block.channels; i += kLanes) {
    const int channel = block.first_channel + i, count = block.channels - i;
    const int64_t in_stack = block.matrix * w.n + channel;
    // sub1's levels are in its sums already.
    const Floats scale = w.format == kSub1
                             ? broadcast(1)
                             : load_up_to(w.channel_scales, DType::kF32, in_stack, count);
    // Adding -0 changes nothing, not even the sign of a zero.
    const Floats bias =
        matmul.bias ? load_up_to(matmul.bias, matmul.bias_dtype, in_stack, count) : -Floats{};
    for (int token = 0; token < block.tokens; ++token) {
      const Floats y = sums(token, i) * scale * inputs.token_scale(token) + bias;
      const int64_t row = first_row(matmul, block) + token;
      store_up_to(matmul.out, matmul.out_dtype, row * w.n + channel, count, y);
    }
  }
}

}  // namespace jaxq::cpu::JAXQ_ISA
