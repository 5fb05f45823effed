// Which queries a block of the attention kernels takes.
#pragma once

#include "cuda/attention/sequence.cuh"
#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::attention {

// A warp has 16 of them.
struct QueryBlock {
  Sequence sequence;
  int head;
  Range queries;  // The first block of a head may start before query 0.

  // Heads are taken in sections, whose tiles stay in L2. Within one, the latest queries come first:
  // causal ones take the longest, and short blocks fill the last gaps best. For the same reason,
  // the block that is only partly filled is the earliest.
  __device__ static QueryBlock of_this_block(const Problem& p, int size) {
    const unsigned flat = blockIdx.z * gridDim.x + blockIdx.x, head = flat % p.heads;
    const int end = ceil_div(p.queries, 64) * 64 - blockIdx.y * size;
    return {Sequence(p, flat / p.heads, head / p.group_heads), int(head), {end - size, size}};
  }

  // Of this lane's first row, and 8 less than that of its second.
  __device__ int query() const {
    return queries.first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  }

  // In q and in the result.
  __device__ int64_t offset(int query) const {
    const Problem& p = sequence.problem;
    return ((int64_t{sequence.batch} * p.queries + query) * p.heads + head) * p.plan.tile.head_dim;
  }
};

// [head in the section][block of the head][section]. A section has about as many heads as share a
// third of Hopper's L2.
inline dim3 attention_grid(const Problem& p, int block_queries) {
  constexpr int kSectionBytes = 17 << 20, kMaxSections = 65535;
  const int heads = p.batch * p.heads;
  const int64_t fitting = std::max<int64_t>(1, kSectionBytes / p.plan.head_bytes()) * p.group_heads;
  int sections = std::min<int64_t>(ceil_div(heads, fitting), kMaxSections);
  while (heads % sections) --sections;
  return dim3(heads / sections, ceil_div(p.queries, block_queries), sections);
}

}  // namespace jaxq::cuda::attention
