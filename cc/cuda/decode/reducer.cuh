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
  ptx::arrive_expecting(
      barrier, (rows << (block.log_sides + g.log_slices)) * block.tokens * kTileN * sizeof(Total));
}

// Memory idles while a kernel ends, so the constructor does all that can be done beforehand.
template <class Encoder, class Total, int kTokenTiles>
class Reducer {
  static constexpr int kLineBytes = kTileN * sizeof(Total);  // One token's sums from one warp.
  static constexpr int kAtOnce = 2 * kTokenTiles;  // Tokens, whose latencies then overlap.
  using PairBits = std::conditional_t<sizeof(Total) == 4, uint2, uint4>;

 public:
  __device__ Reducer(const Block& block, int stage_row, int local_slice) : block_(block) {
    const Geometry& g = block.geometry;
    const int side = block.side_of(stage_row), row = stage_row - side * g.rows;
    const int lane = threadIdx.x % 32, owner = row & ((1 << g.log_cluster) - 1);
    const int slice = (side << g.log_slices) + (block.rank << g.log_local_slices()) + local_slice;
    const int channel = (block.first_row + row) * kTileN + lane % kTileN;
    const int slice_bytes = block.tokens * kLineBytes;
    const uint32_t partials =
        block.address(block.layout.partials) +
        (row >> g.log_cluster << (block.log_sides + g.log_slices)) * slice_bytes;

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
    first_token_ =
        writes ? 2 * ((side << g.log_local_slices()) + local_slice) + lane / kTileN : kMaxTokens;
    source_ = partials + first_token_ * kLineBytes + lane % kTileN * sizeof(Total);
    out_index_ = block.out_index(first_token_, channel);
    if (writes) {
      if ((Encoder::kScaled || block.has_norm()) && block.staged.x) {
        ptx::prefetch_to_l1(block.token_scales() + min(lane % kTileN, block.tokens - 1));
      }
      epilogues_[0] = {block, channel};
      if (block.log_sides) epilogues_[1] = {block.side(1), channel};
      if (block.fused && block.fused->residual) prefetch_residual();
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

    if (block_.has_norm() && !block_.staged.x) {
      ptx::sync_warps(kPeaksBarrier, g.loaders + g.consumers());
    }
    if constexpr (kHasClusters) {
      if (owns_) ptx::wait_barrier(block_.address(Layout::kSumBarrier), 0);
    } else {
      ptx::sync_warps(kConsumersBarrier, g.consumers());
    }

#pragma unroll 1
    for (int first = 0; first < tokens(); first += kAtOnce * stride()) {
      Total totals[2][kAtOnce] = {};
      add_slices(totals[0], 0, first);
      if (block_.log_sides) add_slices(totals[1], 1, first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int token = first + i * stride();
        if (token >= tokens()) break;
        write(token, totals[0][i], totals[1][i], factor);
      }
    }
  }

 private:
  // This lane's tokens count from first_token_, and are every stride()-th of tokens().
  __device__ int tokens() const { return block_.tokens - first_token_; }
  __device__ int stride() const {
    return 2 << (block_.log_sides + block_.geometry.log_local_slices());
  }
  __device__ int64_t out_index(int token) const {
    return out_index_ + int64_t{token} * block_.weights.n;
  }

  __device__ void prefetch_residual() const {
    const auto* residual = static_cast<const char*>(block_.fused->residual);
#pragma unroll 1
    for (int token = 0; token < tokens(); token += stride()) {
      ptx::prefetch_to_l1(residual + out_index(token) * size_of(block_.fused->residual_dtype));
    }
  }

  __device__ void add_slices(Total (&totals)[kAtOnce], int side, int first) const {
    const int slices = 1 << block_.geometry.log_slices;
#pragma unroll 2
    for (int slice = 0; slice < slices; ++slice) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int line =
            (side * slices + slice) * block_.tokens + min(first + i * stride(), tokens() - 1);
        totals[i] += *block_.at<Total>(source_ + line * kLineBytes);
      }
    }
  }

  __device__ void write(int token, float first_side, float second_side, float factor) const {
    const Matmul& matmul = block_.matmul;
    const float scale = token_scale(first_token_ + token);
    if (!block_.fused)
      return epilogues_[0].write(matmul, out_index(token), first_side, factor, scale);
    write_fused(
        *block_.fused, matmul, out_index(token),
        epilogues_[0].result(matmul, first_side, factor, scale),
        epilogues_[1].result(block_.side(block_.log_sides).matmul, second_side, factor, scale));
  }

  __device__ float token_scale(int token) const {
    if (!Encoder::kScaled && !block_.has_norm()) return 1;
    if (block_.staged.x) return block_.token_scales()[token];
    if (block_.has_norm()) return __uint_as_float(block_.peaks()[token]);
    return Scaling<Encoder>{block_.matmul}.token_scale(block_.token_row(token),
                                                       block_.peaks()[token]);
  }

  const Block& block_;
  bool owns_;
  uint32_t target_, target_barrier_ = 0;  // Where this lane's first sums go.
  int first_token_;
  uint32_t source_;  // Slice 0's sum for this lane's first output.
  int64_t out_index_;
  Epilogue epilogues_[2];  // Of each side.
};

}  // namespace jaxq::cuda::decode
