// What each instruction set's copy of the kernels offers, and what it needs from its caller.
//
// A matmul has three steps. Its tokens are prepared, once for all threads and all the matrices that
// share them. Then for each block, a kernel multiplies, and the epilogue finishes its sums.
#pragma once

#include <cstdint>

#include "cpu/operands.h"
#include "fusion.h"

namespace jaxq::cpu {

constexpr int kCacheLine = 64;  // In bytes.

// A band's inputs to a panel fit the L2 cache.
constexpr int kMaxBlockChannels = 2048, kMaxBandTokens = 256;

// Every kernel's region of channels divides this.
constexpr int kChannelStep = 4 * kTileN;

// For float activations, the streaming kernel runs up to this M, and the others above it.
constexpr int kMaxStreamingTokens = 16;

// The inputs that a kernel takes at a time. A panel this deep, or 16 tokens, fit the L1 cache.
constexpr int kDepth = 256;

// An extra cache line keeps rows of floats out of each other's cache sets.
constexpr int kRowStride = kDepth + 16;

// The sparse kernel takes this many tokens at most, and the codes that start in kSparseDepth
// inputs. Those can reach a little further.
constexpr int kSparseTokens = 32, kSparseDepth = 1024, kSparseWindow = kSparseDepth + 32;

// What a token's sums still lack, as two factors around the channel's scale. `first` is a power of
// two, which changes no bits. It keeps a large sum times a large channel scale from overflowing
// when the token's scale is small.
struct TokenScale {
  float first, last;
};

// Neighbouring rows of x that meet the same matrix, in the form that their kernel reads.
struct Tokens {
  int64_t first_row;  // In x and in the result, whose stack of matrices counts as rows.
  int32_t count;
  int32_t pitch;       // `count`, rounded up to MatmulKernel::token_step. The others are zeros.
  void* rows;          // [K / kDepth][pitch], each of MatmulKernel::row_bytes.
  TokenScale* scales;  // [count]

  // The rows that start at input k.
  template <class Row>
  JAXQ_INLINE Row* rows_at(int k) const {
    return static_cast<Row*>(rows) + int64_t{k / kDepth} * pitch;
  }
};

// A block's sums, as [channels / width][Tokens::pitch][width]. The width is a power of two.
struct Sums {
  const float* values;
  int32_t width;
  float unit = 1;  // A power of two, which they still lack.
};

// A thread's working memory, aligned to cache lines.
struct Scratch {
  void* sums;  // Room for Tokens::pitch times the channels, rounded up to kChannelStep.
  void* own;   // MatmulKernel::own_bytes
};

struct MatmulKernel {
  const char* instructions;  // Those that multiply, if they are special.
  void (*prepare)(const FusedMatmul&, const Tokens&, int token);  // Up to the pitch.
  Sums (*multiply)(const Operands&, const Tokens&, const Scratch&);
  int row_bytes;
  int sum_bytes = sizeof(float);
  int token_step = 1;
  int own_bytes = 0;

  explicit operator bool() const { return multiply; }
};

struct AttentionKernels;

// Those that the processor lacks are null.
struct Kernels {
  MatmulKernel streaming, panel, sparse;  // In float32.
  // These take codes as they are, and scale each group's sum.
  MatmulKernel shorts, bytes, bfloat16, amx_bytes, amx_bfloat16;
  bool bytes_saturate;  // Whether `bytes` serves only codes of fewer than 8 bits.

  // Writes a block's results from its sums, of which a gate has two.
  void (*finish)(const FusedMatmul&, int part, const Block&, const Tokens&, const Sums*);
  void (*dequantize)(const Operands&, float* out);  // Of formats in tiles.
  const AttentionKernels* attention;
};

}  // namespace jaxq::cpu
