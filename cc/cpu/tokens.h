// Reads a token for a kernel: through the norm, into a safe range, and quantized if the call asks.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/shuffle.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr int kMaxGroups = kDepth / kSmallestGroup;  // In kDepth inputs.

// How many of kDepth inputs share a scale.
JAXQ_INLINE int group_depth(const Weights& w) {
  return w.group_scales ? 1 << w.group_shift : kDepth;
}

// Magnitudes are compared by their bits, which puts NaN above all others.
JAXQ_INLINE Ints magnitude_bits(Floats values) { return Ints(values) & 0x7fffffff; }

JAXQ_INLINE float largest_magnitude(Ints bits) {
  return Floats(fold(bits, [](Ints a, Ints b) { return max(a, b); }))[0];
}

// kDepth inputs. If they are quantized, values[i] stands for values[i] * scales[its group].
struct Piece {
  alignas(kCacheLine) float values[kDepth];
  float scales[kMaxGroups];
};

class Token {
 public:
  JAXQ_NOINLINE Token(const FusedMatmul& call, int64_t row)
      : matmul_(call.parts[0]), norm_(call.norm), first_(row * matmul_.weights.k) {
    if (matmul_.x_scale) scale_ = matmul_.x_scale[matmul_.one_x_scale ? 0 : row];
    if (is_integer(matmul_.x_dtype)) return;
    if (norm_.gain) inverse_rms_ = 1 / __builtin_sqrtf(mean_square() + norm_.epsilon);

    Ints peaks{};
    for (int i = 0; i < matmul_.weights.k; i += kLanes) peaks = max(peaks, magnitude_bits(at(i)));
    const float peak = largest_magnitude(peaks);
    // Sums are taken before the channel's scale, and can be 2^62 times the largest input while the
    // result is far smaller. So a huge token is divided, which costs only what is below 2^-62.
    constexpr float kHuge = 0x1p64f;
    if (quantizes() && !matmul_.weights.group_scales) {
      const ActivationScale whole(matmul_.activations, peak);
      multiplier_ = whole.multiplier, scale_ = whole.scale;
    } else if (peak > kHuge && peak < __builtin_inff()) {
      multiplier_ = 1 / kHuge, scale_ = kHuge;
    }
  }

  JAXQ_INLINE bool quantizes() const {
    return matmul_.activations != Activations::kFloat && !is_integer(matmul_.x_dtype);
  }

  JAXQ_INLINE TokenScale scale() const {
    const uint32_t exponent = load<uint32_t>(&scale_) & 0x7f800000;
    const float first = max(0x1p-64f, min(load<float>(&exponent), 1.0f));
    return {first, scale_ / first};
  }

  // The inputs from `begin` on. Past K come zeros. Those to be quantized are not yet rounded.
  JAXQ_NOINLINE void read(int begin, Piece& __restrict piece) const {
    for (int i = 0; i < kDepth; i += kLanes) store(piece.values + i, at(begin + i) * multiplier_);
    for (float& scale : piece.scales) scale = 1;
    if (quantizes() && matmul_.weights.group_scales) scale_groups(piece);
  }

 private:
  JAXQ_INLINE Floats stored_at(int input) const {
    return load_up_to(matmul_.x, matmul_.x_dtype, first_ + input, matmul_.weights.k - input);
  }

  // The norm's result is rounded to the type of x, as that of a separate norm is.
  JAXQ_INLINE Floats at(int input) const {
    const int count = matmul_.weights.k - input;
    if (!norm_.gain || count <= 0) return stored_at(input);
    const Floats gain = load_up_to(norm_.gain, norm_.gain_dtype, input, count) + norm_.gain_offset;
    return round_to(matmul_.x_dtype, stored_at(input) * inverse_rms_ * gain);
  }

  JAXQ_INLINE float mean_square() const {
    Floats total{};
    for (int begin = 0; begin < matmul_.weights.k; begin += kDepth) {
      Floats squares{};
      for (int i = begin; i < min(begin + kDepth, matmul_.weights.k); i += kLanes) {
        const Floats values = stored_at(i);
        squares = multiply_add(values, values, squares);
      }
      total += squares;
    }
    return fold(total, [](Floats a, Floats b) { return a + b; })[0] / float(matmul_.weights.k);
  }

  JAXQ_INLINE void scale_groups(Piece& piece) const {
    const int depth = group_depth(matmul_.weights);
    for (int first = 0; first < kDepth; first += depth) {
      float* values = piece.values + first;
      Ints peaks{};
      for (int i = 0; i < depth; i += kLanes) {
        peaks = max(peaks, magnitude_bits(load<Floats>(values + i)));
      }
      const ActivationScale group(matmul_.activations, largest_magnitude(peaks));
      for (int i = 0; i < depth; i += kLanes) {
        store(values + i, load<Floats>(values + i) * group.multiplier);
      }
      piece.scales[first >> matmul_.weights.group_shift] = group.scale;
    }
  }

  const Matmul& matmul_;
  const Norm& norm_;
  const int64_t first_;
  float inverse_rms_ = 1, multiplier_ = 1, scale_ = 1;
};

// Fills a token's rows. Row::set(piece, matmul) gives one the form that its kernel reads.
template <class Row>
void prepare_token(const FusedMatmul& call, const Tokens& tokens, int index) {
  const Matmul& matmul = call.parts[0];
  if (index >= tokens.count) {
    for (int k = 0; k < matmul.weights.k; k += kDepth) tokens.rows_at<Row>(k)[index] = {};
    return;
  }
  const Token token(call, tokens.first_row + index);
  tokens.scales[index] = token.scale();
  for (int k = 0; k < matmul.weights.k; k += kDepth) {
    Piece piece;
    token.read(k, piece);
    tokens.rows_at<Row>(k)[index].set(piece, matmul);
  }
}

// For the float32 kernels, which take the values that any codes stand for.
struct FloatRow {
  JAXQ_INLINE void set(const Piece& piece, const Matmul& matmul) {
    const int shift = matmul.weights.group_shift;
    for (int i = 0; i < kDepth; i += kLanes) {
      Floats codes = load<Floats>(piece.values + i);
      if (matmul.activations == Activations::kFp8) {
        codes = round_to_e4m3(codes);
      } else if (matmul.activations != Activations::kFloat) {
        codes = round_to_integer(codes);
      }
      store(values + i, codes * piece.scales[i >> shift]);
    }
  }

  float values[kRowStride];
};

}  // namespace jaxq::cpu::JAXQ_ISA
