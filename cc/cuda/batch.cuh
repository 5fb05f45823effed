// Which tokens meet which matrix. In a ragged call each warp works that out from the group sizes.
#pragma once

#include "cuda/numeric.cuh"
#include "cuda/staged.h"

namespace jaxq::cuda {

// Consecutive tokens that meet one matrix of the stack.
struct Batch {
  static constexpr int kNoMatrix = -1;  // For the rows after a ragged call's last group.

  int matrix;
  int x_matrix;  // Of x, and of the result.
  int first_token;
  int tokens;  // 0 or less for a batch that a ragged call turns out not to need.

  __device__ bool has_product() const { return tokens > 0 && matrix != kNoMatrix; }
};

// The sum of `value` over this lane and those before it, where add(a, b) adds.
template <class T, class Add>
__device__ __forceinline__ T scan_lanes(T value, Add add) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = add(before, value);
  }
  return value;
}

__device__ __forceinline__ Batch dense_batch(const Matmul& matmul, int matrix, int index,
                                             int tokens) {
  return {matrix, matrix, index * tokens, min(int(matmul.m) - index * tokens, tokens)};
}

// Each group is cut into batches of `tokens`, and the rows after the last group make one more
// group.
__device__ __forceinline__ Batch find_ragged_batch(const Matmul& matmul, int index, int tokens) {
  constexpr int kPerLane = 4;
  const int m = matmul.m, experts = matmul.weights.stack;
  // There are at most m rows and m batches, so sums can stop there, and never overflow.
  auto add = [m](unsigned a, unsigned b) { return int(min(a + b, unsigned(m))); };
  auto batches_of = [tokens](unsigned size) { return int(ceil_div(size, tokens)); };

  int rows_before = 0, batches_before = 0;
#pragma unroll 1
  for (int first = threadIdx.x % 32 * kPerLane;; first += 32 * kPerLane) {
    int sizes[kPerLane], rows = 0, batches = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      sizes[i] = first + i < experts ? min(max(matmul.group_sizes[first + i], 0), m) : m;
    }
#pragma unroll
    for (int size : sizes) rows = add(rows, size), batches = add(batches, batches_of(size));
    rows = add(rows_before, scan_lanes(rows, add));
    batches = add(batches_before, scan_lanes(batches, add));

    // Move on to the first lane whose groups hold the batch, or past them all.
    const unsigned holders = __ballot_sync(~0u, index < batches);
    const int lane = holders ? __ffs(holders) - 1 : 32;
    if (lane > 0) {
      rows_before = __shfl_sync(~0u, rows, lane - 1);
      batches_before = __shfl_sync(~0u, batches, lane - 1);
    }
    if (!holders) continue;

    int expert = __shfl_sync(~0u, first, lane), size = __shfl_sync(~0u, sizes[0], lane);
    int skipped = index - batches_before;
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      const int next_size = __shfl_sync(~0u, sizes[i], lane);
      if (skipped < batches_of(size)) continue;
      skipped -= batches_of(size), rows_before = add(rows_before, size);
      ++expert, size = next_size;
    }
    const int first_token = add(rows_before, skipped * tokens);
    return {expert < experts ? expert : Batch::kNoMatrix, 0, first_token,
            min(add(rows_before, size) - first_token, tokens)};
  }
}

// Batch `index`, below count_batches, of one matrix of x. For a whole warp.
template <int kTokens>
__device__ __forceinline__ Batch find_batch(const Matmul& matmul, int x_matrix, int index) {
  return matmul.group_sizes ? find_ragged_batch(matmul, index, kTokens)
                            : dense_batch(matmul, x_matrix, index, kTokens);
}

}  // namespace jaxq::cuda
