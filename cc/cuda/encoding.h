// The forms in which activations meet the multipliers, and the ways in which sums are scaled.
#pragma once

#include "problem.h"

namespace jaxq::cuda {

// Each has an Encoder in encoders.cuh.
enum class Encoding {
  kBF16,
  kF16,
  kSplitFloat,  // float32 as two bfloat16 terms.
  kScaledF16,   // A wider float as float16, with a power of two per token.
  kInt8,
  kInt16,       // A signed high byte and an unsigned low byte.
  kWholeInt16,  // For dp2a.
  kInt4,        // Packed nibbles.
  kE4m3,
  kE4m3InBF16  // For multipliers that have no fp8. Before sm_80, in float16.
};

constexpr int planes_of(Encoding encoding) {
  return encoding == Encoding::kSplitFloat || encoding == Encoding::kInt16 ? 2 : 1;
}

// Of one activation, over all its planes.
constexpr int encoded_bits(Encoding encoding) {
  switch (encoding) {
    case Encoding::kSplitFloat:
      return 32;
    case Encoding::kInt8:
    case Encoding::kE4m3:
      return 8;
    case Encoding::kInt4:
      return 4;
    default:
      return 16;
  }
}

// With mma.sync. sm_100 to sm_110 only emulate that. So does Hopper, where it serves for tests.
constexpr bool multiplies_fp8(int architecture) {
  return architecture >= 89 && (architecture < 100 || architecture >= 120);
}

constexpr int kSharedLevelsBytes = 256 * 32 * 4;  // Of a LevelsInShared.

// How many inputs are summed before the sum is scaled and added to a float32 total.
enum class Span {
  kAll,     // None are: the tensor cores sum all of K.
  kPlain,   // 128, and there is nothing to scale by. fp8 sums keep too few bits for more.
  kScaled,  // Up to 128.
  kSmall,   // 32, for groups of 32 and 64.
  kTiny     // 16.
};

}  // namespace jaxq::cuda
