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
    const unsigned per_head = ceil_div(p.queries, size), per_section = p.section_heads * per_head;
    const unsigned top = blockIdx.x / per_section * p.section_heads;
    const unsigned width = min(p.section_heads, p.batch * p.heads - top);
    const unsigned index = blockIdx.x - top * per_head, flat = top + index % width;
    const int head = flat % p.heads, end = ceil_div(p.queries, 64) * 64 - index / width * size;
    return {Sequence(p, flat / p.heads, head / (p.heads / p.kv_heads)), head, {end - size, size}};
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

// As many heads as share about a third of Hopper's L2, in sections of even size.
inline int section_heads(const Problem& p) {
  const int64_t heads = int64_t{p.batch} * p.heads;
  const int64_t most =
      std::max<int64_t>(1, (17 << 20) / p.plan.head_bytes()) * (p.heads / p.kv_heads);
  return ceil_div(heads, ceil_div(heads, most));
}

}  // namespace jaxq::cuda::attention
