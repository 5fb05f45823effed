// The epilogue: how finished sums become results, in every matmul kernel.
#pragma once

#include "cpu/inputs.h"

namespace jaxq::cpu::JAXQ_ISA {

// For kLanes of a block's channels. A fused step, such as a gate or a residual, belongs between
// result() and write().
class Epilogue {
 public:
  JAXQ_INLINE Epilogue(const Operands& operands, int channel)
      : operands_(operands), channel_(channel), count_(operands.block.channels - channel) {
    const Weights& w = operands.weights;
    const Matmul& matmul = operands.matmul;
    const int64_t at = operands.channel_index(channel);
    // sub1's levels are in its sums already.
    if (w.format != kSub1) scale_ = load_up_to(w.channel_scales, DType::kF32, at, count_);
    if (matmul.bias) bias_ = load_up_to(matmul.bias, matmul.bias_dtype, at, count_);
  }

  // No steps are fused, so that a bias that is added after the kernel gives the same bits.
  JAXQ_INLINE Floats result(Floats sums, TokenScale token) const {
    return sums * token.first * scale_ * token.last + bias_;
  }

  JAXQ_INLINE void write(int token, Floats results) const {
    const Matmul& matmul = operands_.matmul;
    store_up_to(matmul.out, matmul.out_dtype, operands_.out_index(token, channel_), count_,
                results);
  }

 private:
  const Operands& operands_;
  const int channel_, count_;
  Floats scale_ = broadcast(1);
  Floats bias_ = -Floats{};  // Adding -0 changes nothing, not even the sign of a zero.
};

// sums(token, channel) gives a token's sums for kLanes of the block's channels.
template <class Sums>
JAXQ_NOINLINE void write_results(const Operands operands, const Inputs& inputs, Sums sums) {
  for (int channel = 0; channel < operands.block.channels; channel += kLanes) {
    const Epilogue epilogue(operands, channel);
    for (int token = 0; token < operands.block.tokens; ++token) {
      epilogue.write(token, epilogue.result(sums(token, channel), inputs.token_scale(token)));
    }
  }
}

}  // namespace jaxq::cpu::JAXQ_ISA
