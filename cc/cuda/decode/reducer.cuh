// Adds up the decode kernel's slices of K, and writes the result.
//
// Every warp sends its sums for row r to block r % cluster, which finishes that row. Memory idles
// while a kernel ends, so the epilogue is prepared beforehand, and then each
// consumer thread has little more than four channels of one token to add up.
#pragma once

#include "cuda/decode/block.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/inputs.cuh"
#include "cuda/norm.cuh"

namespace jaxq::cuda::decode {

static_assert(sizeof(Epilogue::Ready) == Layout::kEpilogueBytes, "the layout must know its size");

// For one thread of the block, before the cluster's first barrier.
template <class Total>
__device__ __forceinline__ void expect_partials(const Block& block) {
  const Geometry& g = block.geometry;
  const int lines = (block.finished_rows() << (block.log_sides + g.log_slices)) * block.tokens;
  const uint32_t barrier = block.address(Layout::kSumBarrier);
  ptx::init_barrier(barrier, 1 + 32 * g.loaders);
  ptx::arrive_expecting(barrier, lines * kTileN * sizeof(Total));
}

// For each of `warps` warps. `factor` is a power of two that the sums will lack.
template <class Encoder>
__device__ __forceinline__ void prepare_epilogue(const Block& block, int warp, int warps,
                                                 float factor) {
  const int lane = threadIdx.x % 32, channels = block.finished_rows() * kTileN;
  const bool has_token = warp == warps - 1 && lane < block.tokens;
  float token_scale = 1;
  if (has_token && block.staged.token_scales) {
    token_scale = block.token_scales()[lane];
  } else if (has_token && Encoder::kScaled) {
    token_scale =
        Scaling<Encoder>{block.matmul}.token_scale(block.token_row(lane), block.peaks()[lane]);
  }
#pragma unroll 1
  for (int i = 32 * warp + lane; i < channels; i += 32 * warps) {
    const int channel = block.finished_channel(i / kTileN) + i % kTileN;
    const Epilogue sides[] = {{block, channel}, {block.side(block.log_sides), channel}};
    block.epilogues(0)[i] = sides[0].ready(block.matmul, factor);
    if (block.log_sides) block.epilogues(1)[i] = sides[1].ready(block.side(1).matmul, factor);
  }
  if (has_token) block.finished_token_scales()[lane] = token_scale;
  if constexpr (kHasClusters) ptx::arrive(block.address(Layout::kSumBarrier));
}

template <class Total, int kTokenTiles>
class Reducer {
  static constexpr int kLineBytes = kTileN * sizeof(Total);  // One token's sums from one warp.
  using PairBits = std::conditional_t<sizeof(Total) == 4, uint2, uint4>;

 public:
  __device__ Reducer(const Block& block, int stage_row, int local_slice) : block_(block) {
    const Geometry& g = block.geometry;
    const int side = block.side_of(stage_row), row = stage_row - side * g.rows;
    const int lane = threadIdx.x % 32, owner = row & ((1 << g.log_cluster) - 1);
    const int slice = (block.rank << g.log_local_slices()) + local_slice;
    target_ = line(row >> g.log_cluster, side, slice, lane % 4 * 2) + lane / 4 * sizeof(PairBits);
    if constexpr (kHasClusters) {
      ptx::cluster_wait();
      target_ = ptx::in_block(target_, owner);
      target_barrier_ = ptx::in_block(block.address(Layout::kSumBarrier), owner);
    }
    // Stops the compiler from sinking that arithmetic to where it is used.
    if constexpr (kHasClusters) asm volatile("" : "+r"(target_), "+r"(target_barrier_));
  }

  // `sums` are mma results: channels 2g + {0, 1} by tokens 2t + {0, 1}, for lane 4g + t.
  __device__ void finish(const Total (&sums)[kTokenTiles][4]) const {
    const Geometry& g = block_.geometry;
    if constexpr (!kHasClusters) __syncthreads();  // The sums overwrite the stages.
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (token + threadIdx.x % 4 * 2 >= block_.tokens) continue;
      const Total channels[] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
      const auto pair = bit_cast<PairBits>(channels);
      if constexpr (kHasClusters) {
        ptx::send(target_ + token * kLineBytes, pair, target_barrier_);
      } else {
        *block_.at<PairBits>(target_ + token * kLineBytes) = pair;
      }
    }
    if constexpr (!kHasClusters) __syncthreads();

    // Jobs are numbered [row][token][four channels], with tokens up to a power of two.
    const int log_tokens = kTokenTiles == 2 ? 4 : 32 - __clz(block_.tokens - 1);
    const int jobs = 4 * block_.finished_rows() << log_tokens;
#pragma unroll 1
    for (int job = threadIdx.x - 32 * block_.first_consumer(); job < jobs;
         job += 32 * g.consumers()) {
      const int token = job >> 2 & ((1 << log_tokens) - 1);
      if (token < block_.tokens) finish_four(job >> 2 >> log_tokens, token, job % 4u * 4);
    }
  }

 private:
  // The shared address of a token's sums. `row` counts those that this block finishes.
  __device__ uint32_t line(int row, int side, int slice, int token) const {
    const int slices = (((row << block_.log_sides) + side) << block_.geometry.log_slices) + slice;
    return block_.address(block_.layout.partials) + (slices * block_.tokens + token) * kLineBytes;
  }

  // Channels `first` to `first + 3` of a row.
  __device__ void finish_four(int row, int token, int first) const {
    const int channel = block_.finished_channel(row) + first;
    const FourOutputs outputs(block_, block_.fused, token, channel);
    const float norm_scale =
        block_.norms_inputs() ? NormedInputs(*block_.fused).token_scale(block_.squares(token)) : 0;
    if constexpr (kHasClusters) ptx::wait_barrier(block_.address(Layout::kSumBarrier), 0);

    const float token_scale =
        block_.norms_inputs() ? norm_scale : block_.finished_token_scales()[token];
    float results[2][4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side > block_.log_sides) break;
      struct alignas(16) Four {
        Total sums[4];
      } total{};
      const uint32_t source = line(row, side, 0, token) + first * sizeof(Total);
#pragma unroll 4
      for (int slice = 0; slice < 1 << block_.geometry.log_slices; ++slice) {
        const Four term = *block_.at<Four>(source + slice * block_.tokens * kLineBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) total.sums[i] += term.sums[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[side][i] =
            block_.epilogues(side)[row * kTileN + first + i](total.sums[i], token_scale);
      }
    }
    outputs.write(results[0], results[1]);
  }

  const Block& block_;
  uint32_t target_, target_barrier_ = 0;  // Where this lane's first sums go.
};

}  // namespace jaxq::cuda::decode
