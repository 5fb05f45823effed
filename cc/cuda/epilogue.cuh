// The epilogue: how a finished sum becomes a result, in every matmul kernel.
#pragma once

#include "cuda/gates.cuh"
#include "cuda/operands.cuh"

namespace jaxq::cuda {

// One channel's. Kernels make it well before they end, so that its loads are long done by the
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

  struct alignas(16) Ready {
    float first_scale, last_scale, bias;

    // The last scale is a power of two. So the product is rounded before the bias is added, and a
    // bias that is added after the kernel gives the same bits.
    __device__ float operator()(float sum, float token_scale) const {
      return fmaf(__fmul_rn(__fmul_rn(sum, first_scale), token_scale), last_scale, bias);
    }
  };

  // `factor` is a power of two that the sums still lack.
  __device__ Ready ready(const Matmul& matmul, float factor) const {
    // Most of a huge scale comes last, since the token's may be what keeps the result in range.
    const bool huge = fabsf(scale_) > 0x1p64f;
    return {scale_ * (huge ? 0x1p-56f : 1) * factor, huge ? 0x1p56f : 1,
            to_float(bias_bits_, matmul.bias_dtype)};
  }

  __device__ void write(const Matmul& matmul, int64_t out_index, float sum, float factor = 1,
                        float token_scale = 1) const {
    store_float(matmul.out, matmul.out_dtype, out_index, ready(matmul, factor)(sum, token_scale));
  }

 private:
  float scale_ = 1;
  uint32_t bias_bits_ = 0;
};

// kCount neighbouring results of a token, and what a fused call does to them. Made early, it leaves
// little to do once they are known.
template <int kCount>
class Outputs {
 public:
  // `fused` may be null.
  __device__ Outputs(const Operands& operands, const FusedMatmul* fused, int token, int channel)
      : dtype_(operands.matmul.out_dtype),
        gate_(fused ? fused->gate : Gate::kNone),
        count_(operands.weights.n - channel),
        whole_(operands.weights.n % 4 == 0 && uintptr_t(operands.matmul.out) % 16 == 0) {
    const int64_t index = operands.out_index(token, channel);
    out_ = static_cast<char*>(operands.matmul.out) + index * size_of(dtype_);
    uint32_t bits[kCount] = {};
    const bool has_residual = fused && fused->residual;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has_residual && i < count_)
        bits[i] = load_bits(fused->residual, fused->residual_dtype, index + i);
    }
    // Adding -0 changes no number's bits.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      residuals_[i] = has_residual ? to_float(bits[i], fused->residual_dtype) : -0.0f;
    }
  }

  // `seconds` are the results of a gate's second part.
  __device__ void write(float (&results)[kCount], const float (&seconds)[kCount]) const {
    apply_gate(gate_, results, seconds);
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = __fadd_rn(results[i], residuals_[i]);

    if constexpr (kCount == 4) {
      if (whole_ && count_ > 0) return store_floats(out_, dtype_, 0, bit_cast<float4>(results));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count_) store_float(out_, dtype_, i, results[i]);
    }
  }

 private:
  void* out_;
  DType dtype_;
  Gate gate_;
  int count_;  // Of the channels that exist, from the first on.
  bool whole_;
  float residuals_[kCount];
};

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
