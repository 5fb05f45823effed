// The epilogue: how finished sums become results, after every matmul kernel.
#pragma once

#include "cpu/convert.h"
#include "cpu/functions.h"
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

// One matrix's product with a band, over a block's channels.
class Product {
 public:
  JAXQ_NOINLINE Product(const Matmul& matmul, const Block& block, const Tokens& tokens,
                        const Sums& sums)
      : tokens_(tokens), sums_(sums) {
    const Weights& w = matmul.weights;
    for (int channel = 0; channel < block.channels; channel += kLanes) {
      const int64_t at = Operands{w, block}.channel_index(channel);
      const int count = block.channels - channel;
      // sub1's levels are in its sums already.
      scales_[channel / kLanes] =
          w.format == kSub1 ? broadcast(1) : load_up_to(w.channel_scales, DType::kF32, at, count);
      // Adding -0 changes nothing, not even the sign of a zero.
      biases_[channel / kLanes] =
          matmul.bias ? load_up_to(matmul.bias, matmul.bias_dtype, at, count) : -Floats{};
    }
  }

  // No steps are fused, so that a bias that is added after the kernel gives the same bits.
  JAXQ_INLINE Floats at(int token, unsigned channel) const {
    const unsigned in_region = channel & (sums_.width - 1);
    const Floats sums = load<Floats>(sums_.values + (channel - in_region) * tokens_.pitch +
                                     token * sums_.width + in_region);
    const auto [first, last] = tokens_.scales[token];
    return sums * (first * sums_.unit) * scales_[channel / kLanes] * last +
           biases_[channel / kLanes];
  }

 private:
  const Tokens tokens_;
  const Sums sums_;
  Floats scales_[kMaxBlockChannels / kLanes], biases_[kMaxBlockChannels / kLanes];
};

// result(token, channel) gives kLanes of the block's channels, which still lack any residual.
template <class Result>
JAXQ_INLINE void write_results(const FusedMatmul& call, const Matmul matmul, const Block block,
                               const Tokens tokens, Result result) {
  constexpr int kRowsAhead = 2;
  const void* residual = call.residual;
  const DType residual_dtype = call.residual_dtype;
  for (int token = 0; token < tokens.count; ++token) {
    const int64_t first = (tokens.first_row + token) * matmul.weights.n + block.first_channel;
    for (int channel = 0; channel < block.channels; channel += kLanes) {
      const int count = block.channels - channel;
      // A block's rows are short and far apart, so the processor does not see them coming.
      const int64_t ahead = first + channel + kRowsAhead * int64_t{matmul.weights.n};
      if (token + kRowsAhead < tokens.count) {
        __builtin_prefetch(static_cast<char*>(matmul.out) + ahead * size_of(matmul.out_dtype), 1);
        if (residual)
          __builtin_prefetch(static_cast<const char*>(residual) + ahead * size_of(residual_dtype));
      }
      Floats values = result(token, channel);
      if (residual) values += load_up_to(residual, residual_dtype, first + channel, count);
      store_up_to(matmul.out, matmul.out_dtype, first + channel, count, values);
    }
  }
}

inline void finish_block(const FusedMatmul& call, int part, const Block& block,
                         const Tokens& tokens, const Sums* sums) {
  const Matmul& matmul = call.parts[part];
  const Product first(matmul, block, tokens, sums[0]);
  if (call.gate == Gate::kNone) {
    return write_results(call, matmul, block, tokens,
                         [&](int token, int channel) { return first.at(token, channel); });
  }
  const Product second(call.parts[1], block, tokens, sums[1]);
  write_results(call, matmul, block, tokens, [&, gate = call.gate](int token, int channel) {
    return activate(gate, first.at(token, channel)) * second.at(token, channel);
  });
}

}  // namespace jaxq::cpu::JAXQ_ISA
