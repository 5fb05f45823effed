// Brings the sums of the decode kernel's slices of K together.
//
// Every consumer sends its sums for row r to block r % cluster, which finishes that row.
#pragma once

#include "cuda/decode/block.cuh"

namespace jaxq::cuda::decode {

// kExact: integers that need no scales along K, which are summed exactly.
template <bool kExact>
using Total = std::conditional_t<kExact, int64_t, float>;

// Where a block keeps the sums that it is sent. A line is one token's sums from one consumer.
template <class Total>
struct Partials {
  static constexpr int kLineBytes = kTileN * sizeof(Total);

  const Block& block;

  __device__ int side_bytes() const { return kLineBytes << block.geometry.log_slices; }
  __device__ int token_bytes() const { return side_bytes() << block.log_sides; }
  __device__ int bytes() const { return block.finished_rows() * block.tokens * token_bytes(); }

  // `row` counts those that the block finishes.
  __device__ uint32_t line(int row, int token, int side, int slice) const {
    return block.address(block.layout.partials) + (row * block.tokens + token) * token_bytes() +
           side * side_bytes() + slice * kLineBytes;
  }
};

template <class Total, int kTokenTiles>
class Reducer {
  using PairBits = std::conditional_t<sizeof(Total) == 4, uint2, uint4>;

 public:
  __device__ Reducer(const Block& block, int stage_row, int local_slice) : block_(block) {
    const Geometry& g = block.geometry;
    const int side = block.side_of(stage_row), row = stage_row - side * g.rows;
    const int lane = threadIdx.x % 32, owner = row & ((1 << g.log_cluster) - 1);
    const int slice = (block.rank << g.log_local_slices()) + local_slice;
    target_ = Partials<Total>{block}.line(row >> g.log_cluster, lane % 4 * 2, side, slice) +
              lane / 4 * sizeof(PairBits);
    if constexpr (kHasClusters) {
      ptx::cluster_wait();
      target_ = ptx::in_block(target_, owner);
      target_barrier_ = ptx::in_block(block.sum_barrier(), owner);
    }
    // Stops the compiler from sinking that arithmetic to where it is used.
    if constexpr (kHasClusters) asm volatile("" : "+r"(target_), "+r"(target_barrier_));
  }

  // `sums` are mma results: channels 2g + {0, 1} by tokens 2t + {0, 1}, for lane 4g + t.
  __device__ void send(const Total (&sums)[kTokenTiles][4]) const {
    if constexpr (!kHasClusters) __syncthreads();  // The sums overwrite the stages.
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (token + threadIdx.x % 4 * 2 >= block_.tokens) continue;
      const Total channels[] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
      const auto pair = bit_cast<PairBits>(channels);
      const uint32_t target = target_ + token * Partials<Total>{block_}.token_bytes();
      if constexpr (kHasClusters) {
        ptx::send(target, pair, target_barrier_);
      } else {
        *block_.at<PairBits>(target) = pair;
      }
    }
    if constexpr (!kHasClusters) __syncthreads();
  }

 private:
  const Block& block_;
  uint32_t target_, target_barrier_ = 0;  // Where this lane's first sums go.
};

}  // namespace jaxq::cuda::decode
