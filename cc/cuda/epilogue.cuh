// The epilogue: how a finished sum becomes a result, in every matmul kernel.
#pragma once

#include "cuda/operands.cuh"

namespace jaxq::cuda {

// One channel's. Kernels make it before their main loop, so that its loads are long done by the
// time that they are needed.
class Epilogue {
 public:
  enum ChannelScale { kToApply, kInTheSum };

  // For a lane with nothing to write.
  Epilogue() = default;

  __device__ Epilogue(const Operands& operands, int channel, ChannelScale scale = kToApply) {
    const Matmul& matmul = operands.matmul;
    if (channel >= operands.weights.n) return;
    const int64_t at = operands.channel_index(channel);
    if (scale == kToApply) scale_ = operands.weights.channel_scales[at];
    if (matmul.bias) bias_bits_ = load_bits(matmul.bias, matmul.bias_dtype, at);
  }

  // `factor` is a power of two that the sum still lacks. No steps are fused, so that a bias that is
  // added after the kernel gives the same bits.
  __device__ float result(const Matmul& matmul, float sum, float factor, float token_scale) const {
    const float product = __fmul_rn(__fmul_rn(sum, scale_ * factor), token_scale);
    return __fadd_rn(product, to_float(bias_bits_, matmul.bias_dtype));
  }

  __device__ void write(const Matmul& matmul, int64_t out_index, float sum, float factor = 1,
                        float token_scale = 1) const {
    store_float(matmul.out, matmul.out_dtype, out_index, result(matmul, sum, factor, token_scale));
  }

 private:
  float scale_ = 1;
  uint32_t bias_bits_ = 0;
};

// Both SiLU and GELU's tanh form are x times a sigmoid.
__device__ __forceinline__ float activate(Gate gate, float x) {
  if (gate == Gate::kGelu) return 0.5f * x * erfcf(-0.70710678f * x);
  const float logit = gate == Gate::kSilu ? x : x * fmaf(0.07135481f, x * x, 1.59576912f);
  return __fdividef(x, 1 + __expf(-logit));
}

// Ends a fused call, given the results of a part and, if there is a gate, of the second part.
__device__ __forceinline__ void write_fused(const FusedMatmul& fused, const Matmul& part,
                                            int64_t out_index, float first, float second) {
  float y = fused.gate == Gate::kNone ? first : activate(fused.gate, first) * second;
  if (fused.residual) {
    y += to_float(load_bits(fused.residual, fused.residual_dtype, out_index), fused.residual_dtype);
  }
  store_float(part.out, part.out_dtype, out_index, y);
}

// The result of a batch without a product, written by `threads` threads.
__device__ __forceinline__ void write_zeros(const Operands& operands, int first_channel,
                                            int channels, int thread, int threads) {
  const Matmul& matmul = operands.matmul;
  const int end = min(first_channel + channels, operands.weights.n);
#pragma unroll 1
  for (int token = 0; token < operands.batch.tokens; ++token) {
#pragma unroll 1
    for (int channel = first_channel + thread; channel < end; channel += threads) {
      store_float(matmul.out, matmul.out_dtype, operands.out_index(token, channel), 0);
    }
  }
}

}  // namespace jaxq::cuda
