// Adds up the decode kernel's slices of K, and writes the result.
//
// Every warp sends its sums for row r to block r % cluster, whose warps for that row finish it.
#pragma once

#include "cuda/decode/block.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/inputs.cuh"

namespace jaxq::cuda::decode {

// For one thread of the block, before the cluster's first barrier.
template <class Total>
__device__ __forceinline__ void expect_partials(const Block& block) {
  const Geometry& g = block.geometry;
  const int rows = (g.rows + (1 << g.log_cluster) - 1 - block.rank) >> g.log_cluster;
  const uint32_t barrier = block.address(Layout::kSumBarrier);
  ptx::init_barrier(barrier, 1);
  ptx::arrive_expecting(barrier, (rows << g.log_slices) * block.tokens * kTileN * sizeof(Total));
}

// Memory idles while a kernel ends, so the constructor does all that can be done beforehand.
template <class Encoder, class Total, int kTokenTiles>
class Reducer {
  static constexpr int kLineBytes = kTileN * sizeof(Total);  // One token's sums from one warp.
  using PairBits = std::conditional_t<sizeof(Total) == 4, uint2, uint4>;

 public:
  __device__ Reducer(const Block& block, int row, int local_slice) : block_(block) {
    const Geometry& g = block.geometry;
    const int lane = threadIdx.x % 32, owner = row & ((1 << g.log_cluster) - 1);
    const int slice = (block.rank << g.log_local_slices()) + local_slice;
    const int channel = (block.first_row + row) * kTileN + lane % kTileN;
    const int slice_bytes = block.tokens * kLineBytes;
    const uint32_t partials =
        block.address(block.layout.partials) + (row >> g.log_cluster << g.log_slices) * slice_bytes;

    owns_ = owner == block.rank;
    target_ =
        partials + slice * slice_bytes + lane % 4 * 2 * kLineBytes + lane / 4 * sizeof(PairBits);
    if constexpr (kHasClusters) {
      ptx::cluster_wait();
      target_ = ptx::in_block(target_, owner);
      target_barrier_ = ptx::in_block(block.address(Layout::kSumBarrier), owner);
    }

    // The row's half-warps take turns at its tokens.
    const bool writes = owns_ && channel < block.weights.n;
    first_token_ = writes ? 2 * local_slice + lane / kTileN : kMaxTokens;
    source_ = partials + first_token_ * kLineBytes + lane % kTileN * sizeof(Total);
    out_index_ = block.out_index(first_token_, channel);
    if (writes) {
      if (Encoder::kScaled && block.staged.x) {
        ptx::prefetch_to_l1(block.token_scales() + min(lane % kTileN, block.tokens - 1));
      }
      epilogue_ = {block, channel};
    }
    // Stops the compiler from sinking that arithmetic to where it is used.
    asm volatile("" : "+r"(target_), "+r"(target_barrier_), "+r"(source_), "+l"(out_index_));
  }

  // `sums` are mma results: channels 2g + {0, 1} by tokens 2t + {0, 1}, for lane 4g + t.
  // They still lack `factor`.
  __device__ void finish(const Total (&sums)[kTokenTiles][4], float factor) const {
    const Geometry& g = block_.geometry;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int line = i / 2 * 8 + i % 2;
      if (line + threadIdx.x % 4 * 2 >= block_.tokens) continue;
      const Total channels[] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
      const auto pair = bit_cast<PairBits>(channels);
      if constexpr (kHasClusters) {
        ptx::send(target_ + line * kLineBytes, pair, target_barrier_);
      } else {
        *block_.at<PairBits>(target_ + line * kLineBytes) = pair;
      }
    }

    if constexpr (kHasClusters) {
      if (owns_) ptx::wait_barrier(block_.address(Layout::kSumBarrier), 0);
    } else {
      ptx::sync_warps(1, g.consumers());
    }

    // Several tokens at once, to overlap their latencies.
    constexpr int kBatch = 2 * kTokenTiles;
    const int stride = 2 << g.log_local_slices(), tokens = block_.tokens - first_token_;
#pragma unroll 1
    for (int first = 0; first < tokens; first += kBatch * stride) {
      Total totals[kBatch] = {};
#pragma unroll 2
      for (int slice = 0; slice < 1 << g.log_slices; ++slice) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int line = slice * block_.tokens + min(first + i * stride, tokens - 1);
          totals[i] += *block_.at<Total>(source_ + line * kLineBytes);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i * stride;
        if (token >= tokens) break;
        epilogue_.write(block_.matmul, out_index_ + int64_t{token} * block_.weights.n, totals[i],
                        factor, token_scale(token));
      }
    }
  }

 private:
  __device__ float token_scale(int token) const {
    if constexpr (!Encoder::kScaled) return 1;
    token += first_token_;
    if (block_.staged.x) return block_.token_scales()[token];
    return Scaling<Encoder>{block_.matmul}.token_scale(block_.token_row(token),
                                                       block_.peaks()[token]);
  }

  const Block& block_;
  bool owns_;
  uint32_t target_, target_barrier_ = 0;  // Where this lane's first sums go.
  int first_token_;
  uint32_t source_;  // Slice 0's sum for this lane's first output.
  int64_t out_index_;
  Epilogue epilogue_;
};

}  // namespace jaxq::cuda::decode
