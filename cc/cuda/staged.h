// Activations that are ready for the multipliers.
#pragma once

#include "cuda/encoding.h"
#include "fusion.h"

namespace jaxq::cuda {

constexpr int kPadK = 128;

// Either x itself, or its encoding in the workspace. Rows are aligned to 16 bytes.
struct Staged {
  const char* x;  // [stack * m][plane][row_bytes]. Null if the decode kernel must encode x itself.
  int64_t row_bytes, pitch;
  float* token_scales;  // [stack][scale_pitch], or null
  float* group_scales;  // [stack][groups][scale_pitch], or null
  int64_t scale_pitch;
  int groups;

  // x has a stack of its own: in a ragged call one matrix, however many the weights have.
  JAXQ_INLINE float* token_scales_of(int64_t x_matrix) const {
    return token_scales + x_matrix * scale_pitch;
  }

  JAXQ_INLINE float* group_scales_of(int64_t x_matrix, int group) const {
    return group_scales + (x_matrix * groups + group) * scale_pitch;
  }
};

struct Problem {
  Matmul matmul;
  Staged staged;
  char* exchange;  // The part of the workspace for a GEMM's partial sums.
};

struct FusedProblem {
  Staged staged;
  FusedMatmul fused;
  char* exchange;
};

// The workspace takes this much for each of stack * (m + 3) tokens.
inline int64_t workspace_per_token(Encoding encoding, int k, int groups) {
  return int64_t{ceil_div(k, kPadK)} * kPadK * encoded_bits(encoding) / 8 + 4 * (1 + groups);
}

// How many batches of up to `tokens` rows a matrix of x can need. If it is ragged, each expert's
// group and the rows after the last may end in a short one; otherwise `experts` is 0.
JAXQ_INLINE int64_t count_batches(int64_t m, int64_t experts, int tokens) {
  const int64_t groups = m < experts + 1 ? m : experts + 1;
  return (m + groups * (tokens - 1)) / tokens;
}

JAXQ_INLINE int64_t count_batches(const Matmul& matmul, int tokens) {
  return count_batches(matmul.m, matmul.group_sizes ? matmul.weights.stack : 0, tokens);
}

}  // namespace jaxq::cuda
