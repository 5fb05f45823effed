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
class Peak {
 public:
  // It reads whole vectors.
  JAXQ_INLINE Peak& include(const float* values, int count) {
    for (int i = 0; i < count; i += kLanes) bits_ = max(bits_, load<Ints>(values + i) & 0x7fffffff);
    return *this;
  }

  JAXQ_INLINE float magnitude() const {
    return Floats(fold(bits_, [](Ints a, Ints b) { return max(a, b); }))[0];
  }

 private:
  Ints bits_{};
};

// kDepth inputs. If they are quantized, values[i] stands for values[i] * scales[its group].
struct Piece {
  alignas(kCacheLine) float values[kDepth];
  float scales[kMaxGroups];
};

// kDepth elements from array[index] on, of which `count` exist. The others are zeros.
JAXQ_NOINLINE inline void load_piece(const void* array, DType dtype, int64_t index, int count,
                                     float* __restrict values) {
  if (count < kDepth) {
    for (int i = 0; i < kDepth; i += kLanes)
      store(values + i, load_up_to(array, dtype, index + i, count - i));
    return;
  }
  visit_dtype(dtype, [&](auto type) JAXQ_INLINED {
    for (int i = 0; i < kDepth; i += kLanes) {
      store(values + i, load_up_to(array, type(), index + i, kLanes));
    }
  });
}

class Token {
 public:
  JAXQ_NOINLINE Token(const FusedMatmul& call, int64_t row)
      : matmul_(call.parts[0]), norm_(call.norm), first_(row * matmul_.weights.k) {
    if (matmul_.x_scale) scale_ = matmul_.x_scale[matmul_.one_x_scale ? 0 : row];
    if (is_integer(matmul_.x_dtype)) return;
    if (norm_.gain) inverse_rms_ = 1 / __builtin_sqrtf(mean_square() + norm_.epsilon);

    Peak whole_token;
    for (int begin = 0; begin < matmul_.weights.k; begin += kDepth) {
      Piece piece;
      read_normed(begin, piece.values);
      whole_token.include(piece.values, kDepth);
    }
    const float peak = whole_token.magnitude();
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
    read_normed(begin, piece.values);
    if (multiplier_ != 1) {
      for (float& value : piece.values) value *= multiplier_;
    }
    for (float& scale : piece.scales) scale = 1;
    if (quantizes() && matmul_.weights.group_scales) scale_groups(piece);
  }

 private:
  JAXQ_INLINE void read_stored(int begin, float* values) const {
    load_piece(matmul_.x, matmul_.x_dtype, first_ + begin, matmul_.weights.k - begin, values);
  }

  // The norm's result is rounded to the type of x, as that of a separate norm is.
  JAXQ_NOINLINE void read_normed(int begin, float* __restrict values) const {
    read_stored(begin, values);
    if (!norm_.gain) return;
    alignas(kCacheLine) float gains[kDepth];
    load_piece(norm_.gain, norm_.gain_dtype, begin, matmul_.weights.k - begin, gains);
    for (int i = 0; i < kDepth; ++i)
      values[i] = values[i] * inverse_rms_ * (gains[i] + norm_.gain_offset);
    if (matmul_.x_dtype == DType::kF32) return;
    for (int i = 0; i < kDepth; i += kLanes) {
      store(values + i, round_to(matmul_.x_dtype, load<Floats>(values + i)));
    }
  }

  JAXQ_INLINE float mean_square() const {
    Floats total{};
    for (int begin = 0; begin < matmul_.weights.k; begin += kDepth) {
      Piece piece;
      read_stored(begin, piece.values);
      Floats squares{};
      for (int i = 0; i < kDepth; i += kLanes) {
        squares =
            multiply_add(load<Floats>(piece.values + i), load<Floats>(piece.values + i), squares);
      }
      total += squares;
    }
    return fold(total, [](Floats a, Floats b) { return a + b; })[0] / float(matmul_.weights.k);
  }

  JAXQ_INLINE void scale_groups(Piece& piece) const {
    const int depth = group_depth(matmul_.weights);
    for (int first = 0; first < kDepth; first += depth) {
      float* values = piece.values + first;
      const ActivationScale group(matmul_.activations, Peak().include(values, depth).magnitude());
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
