// What each instruction set's copy of the kernels offers, and what it needs from its caller.
#pragma once

#include <cstdint>

#include "cpu/operands.h"

namespace jaxq::cpu {

constexpr int kCacheLine = 64;  // In bytes.

// A block decodes its weights and converts its inputs for itself, so large blocks repeat less.
constexpr int kMaxBlockChannels = 512;
constexpr int kMaxBlockTokens = 264;  // Their inputs to a panel still fit the L2 cache.

// The size of the fewest equal parts of `total` that are at most `limit`.
JAXQ_INLINE int even_part(int64_t total, int limit) {
  return total == 0 ? 1 : int(ceil_div(total, ceil_div(total, limit)));
}

// Every kernel's strip of channels divides this.
constexpr int kChannelStep = 4 * kTileN;

// For float activations, the streaming kernel runs up to this M, and the panel kernel above it.
constexpr int kMaxStreamingTokens = 16;

// The inputs that a kernel takes at a time. A panel this deep, or 16 tokens, fit the L1 cache.
constexpr int kDepth = 256;

// An extra cache line keeps the rows of Scratch::x out of each other's cache sets.
constexpr int kRowStride = kDepth + 16;

// The sparse kernel takes this many tokens at most, and the codes that start in kSparseDepth
// inputs. Those can reach a little further.
constexpr int kSparseTokens = 32, kSparseDepth = 1024, kSparseWindow = kSparseDepth + 32;

JAXQ_INLINE constexpr bool is_integer(Activations type) {
  return type != Activations::kFloat && type != Activations::kFp8;
}

// A thread's working memory, aligned to cache lines. The sparse kernel has room for kSparseTokens
// whatever the block holds, and for kSparseWindow floats of each.
struct Scratch {
  void* x;     // For each token, the room of kRowStride floats.
  void* sums;  // tokens * channels, with channels rounded up to kChannelStep.
};

struct MatmulKernel {
  void (*run)(const Operands&, const Scratch&);
  int sum_bytes;  // Of one of Scratch::sums.
};

struct Kernels {
  MatmulKernel streaming, panel, integer, sparse;
  void (*dequantize)(const WeightOperands&, float* out);  // Of formats in tiles.
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace jaxq::cpu
