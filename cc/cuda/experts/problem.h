// A validated call of a whole layer of experts, and where its intermediate results lie.
#pragma once

#include <algorithm>

#include "fusion.h"

namespace jaxq::cuda::experts {

// The sort keeps two counters for each expert in shared memory, and gives each of a token's choices
// a thread.
constexpr int kMaxExperts = 4096, kMaxTop = 256;

// Kernels move this many elements at a time, so every width must be a multiple of it.
constexpr int kVector = 8;

// There is a row for each token and each of its choices. A choice of no expert adds nothing.
struct Routing {
  const int32_t* choices;  // [tokens, top]
  const void* weights;     // [tokens, top]
  DType weights_dtype;
  int tokens, top, experts;

  JAXQ_INLINE int rows() const { return tokens * top; }
  JAXQ_INLINE bool is_expert(int32_t choice) const { return uint32_t(choice) < uint32_t(experts); }
};

// gate(a) * b. With a limit it is gpt-oss's instead: a is at most the limit and b within it, and
// the result is a * sigmoid(slope * a) * (b + 1).
struct Gating {
  Gate gate;
  float slope, limit;  // The limit is 0 if there is none.
  bool interleaved;    // Whether a and b alternate in one matrix, rather than being its halves.
};

// The workspace's arrays, in bytes. What follows them is for the matmuls' own use.
struct Layout {
  int64_t fixed;  // The group sizes.
  // For each row.
  int64_t outer;     // A copy of its token, and later its result.
  int64_t products;  // With the gate's and the up matrix.
  int64_t hidden;

  // Each array starts at a multiple of this.
  static constexpr int64_t kAlignment = 256;

  Layout(int64_t experts, int64_t k, int64_t inner, int64_t n, int element_bytes)
      : fixed(4 * experts),
        outer(std::max(k, n) * element_bytes),
        products(2 * inner * element_bytes),
        hidden(inner * element_bytes) {}

  // bytes_per_row() * rows + bytes_besides() is enough. Each row also has its place after the sort.
  int64_t bytes_per_row() const { return outer + products + hidden + 4; }
  int64_t bytes_besides() const { return fixed + 5 * kAlignment; }
};

// out[token] = the sum over its choices of weight * down(gating(x[token] @ ups)).
//
// The matmuls are ragged ones of routing.rows() rows, and already point into the workspace.
struct Layer {
  Routing routing;
  Gating gating;
  const void* x;  // [tokens, k]
  void* out;      // [tokens, n]
  DType out_dtype;
  int up_count;  // 1 if one matrix has the channels of both the gate and up.
  Matmul ups[2], down;
  int32_t* group_sizes;  // [experts]
  int32_t* places;       // [tokens, top]: where the sort puts each row.
  void* matmul_workspace;
  int64_t matmul_workspace_bytes;

  // Of x, and of every intermediate result.
  JAXQ_INLINE DType dtype() const { return down.x_dtype; }
  JAXQ_INLINE int inner() const { return down.weights.k; }
};

}  // namespace jaxq::cuda::experts
