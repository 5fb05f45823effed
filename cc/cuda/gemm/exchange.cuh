// How the jobs that share a tile's K add up their sums, through the workspace and in a fixed order.
//
// The ranks take turns at finishing a row's tiles of 8 tokens. Each row of each job has a mailbox:
// a flag for every rank, and then the sums for its tiles, as [tile][rank][lane]. The ranks are
// neighbouring blocks, which the GPU starts in order, so none waits for good.
#pragma once

#include "cuda/gemm/job.cuh"
#include "cuda/gemm/output.cuh"

namespace jaxq::cuda::gemm {

template <class Total>
class Exchange {
  struct alignas(16) Sums {
    Total of_lane[4];
  };
  static constexpr unsigned kTermBytes = 32 * sizeof(Sums);
  // The workspace may hold anything, and clearing it would take a launch. So a raised flag is 64
  // arbitrary bits, which its reader wipes.
  static constexpr uint64_t kRaised = 0xffd3'9e71'7f96'c4a5;

 public:
  // `row` counts from the job's first.
  __device__ Exchange(const Params& params, const Job& job, int row)
      : split_(params.geometry.split),
        rank_(job.rank),
        // Each row starts with another rank, which keeps all of them busy if there are few tiles.
        first_owner_(row - params.geometry.divide_by_split(row) * split_),
        tiles_(ceil_div(unsigned(job.batch.tokens), 8)),
        pitch_(params.geometry.job_rows() * params.geometry.mailbox_bytes),
        first_mailbox_(params.exchange +
                       unsigned(job.first_mailbox + row) * params.geometry.mailbox_bytes) {}

  // sum(j, i) is element i of tile j. It posts whole chunks.
  template <int kTiles, class Sum>
  __device__ void post(Sum sum) const {
    char* terms = first_mailbox_ + own_offset() + rank_ * kTermBytes;
    int owner = first_owner_, in_lap = 0;
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      if (j > 0 && j % kChunkTiles == 0 && j >= tiles_) break;
      *reinterpret_cast<Sums*>(terms + (owner * pitch_ + (j - in_lap) * kTermBytes)) = {
          sum(j, 0), sum(j, 1), sum(j, 2), sum(j, 3)};
      if (++owner == split_) owner = 0;
      if (++in_lap == split_) in_lap = 0;
    }
  }

  // Waits until the like warps of all ranks have posted what they have.
  __device__ void meet() const {
    __syncwarp();
    const int lane = threadIdx.x % 32, other = min(lane, split_ - 1);
    if (lane < split_) ptx::store_in_order(flag(other, rank_), kRaised);
    // The lanes wait together. If they could part here, ptxas would assume that they are apart in
    // all later jobs, and do without uniform registers.
    while (__any_sync(~0u, ptx::load_in_order(flag(rank_, other)) != kRaised)) continue;
    if (lane < split_) *flag(rank_, other) = 0;
    __syncwarp();
  }

  __device__ void add_up_and_write(const Output& output) const {
    constexpr int kAtOnce = kMaxSplit;  // Loads in flight.
    const auto* terms =
        reinterpret_cast<const Sums*>(first_mailbox_ + rank_ * pitch_ + own_offset());
    auto own_terms = [&](int tile) { return tile < tiles_ ? split_ : 0; };
    auto finish = [&](int tile, const Sums* held, int count) {
      Total total[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * count; ++i) total[i % 4] += held[i / 4].of_lane[i % 4];
      output.write_tile(tile, {float(total[0]), float(total[1]), float(total[2]), float(total[3])});
    };
    // Up to four ranks leave room for the loads of a second tile.
    const bool two = 2 * split_ <= kAtOnce;
#pragma unroll 1
    for (int tile = rank_ - first_owner_ + (rank_ < first_owner_ ? split_ : 0); tile < tiles_;
         tile += split_ << two, terms += 32 * split_ << two) {
      Sums held[kAtOnce] = {};
      const Sums* later = terms + 32 * (two ? split_ : kAtOnce / 2);
      const int later_count = two ? own_terms(tile + split_) : split_ - kAtOnce / 2;
#pragma unroll
      for (int i = 0; i < kAtOnce / 2; ++i) {
        if (i < split_) held[i] = terms[32 * i];
        if (i < later_count) held[kAtOnce / 2 + i] = later[32 * i];
      }
      if (!two) {
        finish(tile, held, kAtOnce);
      } else {
        finish(tile, held, kAtOnce / 2), finish(tile + split_, held + kAtOnce / 2, kAtOnce / 2);
      }
    }
  }

 private:
  __device__ static unsigned own_offset() { return kFlagBytes + threadIdx.x % 32 * sizeof(Sums); }

  __device__ uint64_t* flag(int reader, int writer) const {
    return reinterpret_cast<uint64_t*>(first_mailbox_ + reader * pitch_) + writer;
  }

  const int split_, rank_, first_owner_, tiles_;
  const unsigned pitch_;  // From one rank's mailbox to the next one's.
  char* const first_mailbox_;
};

// Ends a job for a warp that holds kRows rows from `row` on, by kTiles tiles of 8 tokens.
// sum(r, j, i) is element i of tile j in the r-th of them, and lacks the power of two `factor`.
template <int kRows, int kTiles, class Sum>
__device__ __forceinline__ void finish_job(const Params& params, const Job& job, int row,
                                           float factor, Sum sum) {
  auto output = [&](int r) {
    return Output(job.operands(params), job.first_row + row + r, factor);
  };
  if (ptx::uniform(job.rank == Job::kWhole)) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      output(r).template write<kTiles>([&](int j, int i) { return float(sum(r, j, i)); });
    }
    return;
  }

  auto exchange = [&](int r) { return Exchange<decltype(sum(0, 0, 0))>(params, job, row + r); };
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    exchange(r).template post<kTiles>([&](int j, int i) { return sum(r, j, i); });
  }
#pragma unroll 1
  for (int r = 0; r < kRows; ++r) {
    const Output ready = output(r);  // While the sums are on their way.
    if (r == 0) exchange(0).meet();
    exchange(r).add_up_and_write(ready);
  }
}

}  // namespace jaxq::cuda::gemm
