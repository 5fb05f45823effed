// A validated call, as every back end receives it. docs/architecture.md describes the arrays.
#pragma once

#include <cstdint>

#include "activations.h"
#include "formats/formats.h"

namespace jaxq {

enum class DType : int32_t { kBF16, kF16, kF32, kS8, kS16 };

JAXQ_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kF32 ? 4 : dtype == DType::kS8 ? 1 : 2;
}

JAXQ_INLINE constexpr bool is_integer(DType dtype) {
  return dtype == DType::kS8 || dtype == DType::kS16;
}

// A stack of quantized matrices. A weight is (level - zero) * group scale * channel scale.
// sub1 has `streams` in place of codes, and its channel scales are the high levels.
struct Weights {
  const uint32_t* codes;        // [stack, k_tiles, n_tiles, Decoder::kTileWords]
  const float* channel_scales;  // [stack, n]
  const void* group_scales;     // scale_type [stack, groups, n_tiles, kTileN]; null if per channel
  const uint16_t* zeros;        // float16 [stack, groups, n_tiles, kTileN]; null if symmetric
  const float* levels;          // A table of kTableLevels, if the decoder has one.
  int64_t stack;
  int32_t n, k;
  int32_t n_tiles, k_tiles, groups;
  int32_t group_shift;   // Input k is in group k >> group_shift. Per channel, that is always 0.
  int32_t levels_pitch;  // From one matrix's table to the next, or 0 if they share one.
  FormatId format;
  ScaleType scale_type;
  sub1::Streams streams;

  // Inputs past K count as in the last group.
  JAXQ_INLINE int group_of(int input) const { return (input < k ? input : k - 1) >> group_shift; }

  // In `codes`, counted in tiles.
  JAXQ_INLINE int64_t tile_index(int64_t matrix, int k_tile, int n_tile) const {
    return (matrix * k_tiles + k_tile) * n_tiles + n_tile;
  }

  // In `group_scales` and `zeros`, of a tile's first channel.
  JAXQ_INLINE int64_t group_index(int64_t matrix, int group, int n_tile) const {
    return ((matrix * groups + group) * n_tiles + n_tile) * kTileN;
  }

  JAXQ_INLINE const float* levels_of(int64_t matrix) const {
    return levels + matrix * levels_pitch;
  }
};

// out = x @ weights + bias, for each matrix of the stack.
//
// Float x is first quantized to `activations`, with a scale per token and group of the weights.
// Integer x is taken as it is, and `activations` is then its own type.
//
// With `group_sizes` the call is ragged: x and out are one matrix each, whose first group_sizes[0]
// rows meet the stack's first matrix, and so on. A negative size counts as 0, groups are cut off at
// row m, and rows after the last group give zeros. They get no bias, and x is always float.
struct Matmul {
  Weights weights;
  const void* x;     // [stack, m, k]
  const void* bias;  // [stack, n], or null
  void* out;         // [stack, m, n]
  int64_t m;
  DType x_dtype, bias_dtype, out_dtype;
  Activations activations;
  bool one_x_scale;            // Whether all tokens share x_scale[0].
  const float* x_scale;        // [stack, m], or null. Only for integer x.
  const int32_t* group_sizes;  // [stack], or null.

  // The matrices in x and in out.
  JAXQ_INLINE int64_t x_stack() const { return group_sizes ? 1 : weights.stack; }
};

// out = the float weights, transposed. float16 cannot hold weights of every magnitude, so for
// that type kHalfHeadroom stands in for the channel scale, and the caller applies the rest. sub1
// has no such scale, and cannot be written as float16.
struct Dequantize {
  Weights weights;
  void* out;  // [stack, n, k]
  DType out_dtype;
};

// Any (level - zero) * group scale fits float16 once it is multiplied by this.
constexpr float kHalfHeadroom = 1.0f / 512;

}  // namespace jaxq
