// Hands a block's tokens to every kernel, as floats or quantized if the call asks.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kMaxGroups = kDepth / kSmallestQuantizedGroup;  // In kDepth inputs.

// How many of kDepth inputs share a scale.
JAXQ_INLINE int group_depth(const Weights& w) {
  return w.group_scales ? 1 << w.group_shift : kDepth;
}

// kDepth integer activations of one token.
struct CodeRow {
  int16_t codes[kDepth];
  float scales[kMaxGroups];
  float code_sums[kMaxGroups];  // At most 2^23, so exact.
};
static_assert(sizeof(CodeRow) <= sizeof(float) * kRowStride, "a row must fit Scratch::x");

// What a token's sums still lack, as two factors around the channel's scale. `first` is a power of
// two, which changes no bits. It keeps a large sum times a large channel scale from overflowing
// when the token's scale is small.
struct TokenScale {
  TokenScale() = default;

  JAXQ_INLINE explicit TokenScale(float scale) {
    const uint32_t exponent = load<uint32_t>(&scale) & 0x7f800000;
    first = max(0x1p-64f, min(load<float>(&exponent), 1.0f));
    last = scale / first;
  }

  float first, last;
};

// Each block quantizes for itself. That repeats a little work, but no thread waits for another
// and no copy of x is kept. Every kernel reads x through at(), where a fused norm would belong.
class Inputs {
 public:
  JAXQ_NOINLINE explicit Inputs(const Operands& operands)
      : operands_(operands),
        matmul_(operands.matmul),
        tokens_(operands.block.tokens),
        quantizes_(matmul_.activations != Activations::kFloat && !is_integer(matmul_.x_dtype)) {
    for (int token = 0; token < tokens_; ++token) {
      const auto [multiplier, scale] = scaling_of_token(token);
      per_token_[token] = {multiplier, TokenScale(scale), false};
    }
  }

  JAXQ_INLINE TokenScale token_scale(int token) const { return per_token_[token].scale; }

  // kLanes of a token's inputs as they are, from `input` on. Past K come zeros.
  JAXQ_INLINE Floats at(int token, int input) const {
    const int count = operands_.weights.k - input;
    return load_up_to(matmul_.x, matmul_.x_dtype, operands_.x_index(token, input), count);
  }

  // Fills rows[token][kRowStride] with kDepth inputs from `begin` on.
  JAXQ_NOINLINE void gather(int begin, float* rows) {
    for (int token = 0; token < tokens_; ++token) {
      float* row = rows + token * kRowStride;
      read_in_range(token, begin, row);
      if (quantizes_) round_to_fp8(token, row);
    }
  }

  JAXQ_NOINLINE void gather(int begin, CodeRow* rows) {
    for (int token = 0; token < tokens_; ++token) {
      float values[kDepth];
      read_in_range(token, begin, values);
      round_to_integers(token, values, rows[token]);
    }
  }

  // Whether a token has changed its scale since this was last asked, which voids the sums so far.
  JAXQ_INLINE bool must_start_again() {
    const bool changed = rescaled_;
    rescaled_ = false;
    return changed;
  }

 private:
  struct Scaling {
    float multiplier, scale;
  };

  struct Token {
    float multiplier;  // Turns its inputs into codes, if they share one scale.
    TokenScale scale;
    bool is_huge;
  };

  JAXQ_NOINLINE void read(int token, int begin, float* __restrict values) const {
    for (int i = 0; i < kDepth; i += kLanes) store(values + i, at(token, begin + i));
  }

  // Sums are taken before the channel's scale, and can be 2^62 times the largest input while the
  // result is far smaller. So a token with a huge input is divided by a power of two, which costs
  // only what is below 2^-62. Such tokens are too rare to look for in a pass of their own.
  JAXQ_INLINE void read_in_range(int token, int begin, float* values) {
    constexpr float kHuge = 0x1p64f;
    read(token, begin, values);
    if (is_integer(matmul_.x_dtype) || (quantizes_ && !matmul_.weights.group_scales)) return;
    if (per_token_[token].is_huge) {
      for (int i = 0; i < kDepth; ++i) values[i] *= 1 / kHuge;
      return;
    }
    const float peak = largest(raise_peaks(Ints{}, values, kDepth));
    if (peak > kHuge && peak < __builtin_inff()) {
      per_token_[token] = {1, TokenScale(kHuge), true};
      rescaled_ = true;
    }
  }

  // Magnitudes are compared by their bits, which puts NaN above all others.
  JAXQ_INLINE static Ints raise_peaks(Ints peaks, const float* values, int count) {
    for (int i = 0; i < count; i += kLanes) peaks = max(peaks, load<Ints>(values + i) & 0x7fffffff);
    return peaks;
  }

  JAXQ_INLINE static float largest(Ints peaks) {
    int32_t peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = max(peak, peaks[lane]);
    return load<float>(&peak);
  }

  JAXQ_INLINE Scaling scaling_for(Ints peaks) const {
    const ActivationScale scaling(matmul_.activations, largest(peaks));
    return {scaling.multiplier, scaling.scale};
  }

  Scaling scaling_of_token(int token) const {
    if (matmul_.x_scale) {
      return {1, matmul_.x_scale[matmul_.one_x_scale ? 0 : operands_.token_row(token)]};
    }
    if (!quantizes_ || matmul_.weights.group_scales) return {1, 1};
    Ints peaks{};
    for (int begin = 0; begin < matmul_.weights.k; begin += kDepth) {
      float values[kDepth];
      read(token, begin, values);
      peaks = raise_peaks(peaks, values, kDepth);
    }
    return scaling_for(peaks);
  }

  JAXQ_INLINE Scaling scaling_of_group(int token, const float* values, int count) const {
    if (!quantizes_ || !matmul_.weights.group_scales) return {per_token_[token].multiplier, 1};
    return scaling_for(raise_peaks(Ints{}, values, count));
  }

  // No CPU multiplies e4m3, so the float kernels take the values that the codes stand for.
  void round_to_fp8(int token, float* values) const {
    const int depth = group_depth(matmul_.weights);
    for (int first = 0; first < kDepth; first += depth) {
      const auto [multiplier, scale] = scaling_of_group(token, values + first, depth);
      for (int i = first; i < first + depth; i += kLanes) {
        store(values + i, round_to_e4m3(load<Floats>(values + i) * multiplier) * scale);
      }
    }
  }

  void round_to_integers(int token, const float* values, CodeRow& row) const {
    const int depth = group_depth(matmul_.weights);
    for (int first = 0, group = 0; first < kDepth; first += depth, ++group) {
      const auto [multiplier, scale] = scaling_of_group(token, values + first, depth);
      Ints sums{};
      for (int i = first; i < first + depth; i += kLanes) {
        const Ints codes = round_to_int16(load<Floats>(values + i) * multiplier);
        store(row.codes + i, __builtin_convertvector(codes, SignedShorts));
        sums += codes;
      }
      int32_t sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
      row.scales[group] = scale;
      row.code_sums[group] = float(sum);
    }
  }

  const Operands& operands_;
  const Matmul& matmul_;
  const int tokens_;
  const bool quantizes_;
  bool rescaled_ = false;
  Token per_token_[kMaxBlockTokens];
};

}  // namespace jaxq::cpu::JAXQ_ISA
