// Attention for Hopper.
//
// Three warpgroups of 64 queries share a ring of tiles. Each scores a tile, weighs the scores and
// multiplies by the values. They take turns at the weighing, so that one's softmax overlaps the
// products of the other two.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

namespace jaxq::cuda::attention {

constexpr int kGroups = 3;

// Left alone, the warpgroups fall into step: all weigh, and then all multiply. With 16-bit values
// the products take long enough to keep them apart, and turns only cost time.
template <bool kEnabled>
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  __device__ void take() const {
    if constexpr (kEnabled) ptx::sync_warps(1 + group_, 8);
  }

  __device__ void pass() const {
    if constexpr (kEnabled) ptx::arrive_warps(1 + (group_ + 1) % kGroups, 8);
  }

  // Takes the turn that is left over.
  __device__ void finish() const {
    if (group_ == 0) take();
  }

 private:
  const int group_;
};

template <int kHeadDim, class Value>
class WgmmaBlock {
  using Rows = Softmax<kHeadDim, Value>;
  static constexpr TileLayout kTile = Rows::kTile;
  static constexpr int kDepth = kTile.bytes() < 40000 ? 6 : 4;
  // A stage is refilled this many tiles after its use, when the other warpgroups are done with it.
  static constexpr int kLag = kDepth / 2;

 public:
  static constexpr int kThreads = 128 * kGroups, kQueries = 64 * kGroups;
  static constexpr bool kCompiles = kHasWgmma;

  // Shared memory holds the ring, each lane's fragments of Q, and the barriers.
  static constexpr int kFragments = kDepth * kTile.bytes();
  static constexpr int kBarriers = kFragments + kQueries * kHeadDim;
  static constexpr int kSharedBytes = kBarriers + 16 * kDepth;

  __device__ static void run(const Problem& problem, uint32_t shared) {
    const auto block = QueryBlock::of_this_block(problem, kQueries);
    const int warp = ptx::warp_index(), tiles = block.sequence.tiles(block.queries);
    const char* source = block.sequence.workspace();
    auto ring_at = [&](unsigned tile) {
      return Ring{shared + kBarriers, kDepth, int(tile % kDepth), tile / kDepth % 2};
    };
    auto load = [&](int tile) {
      if (warp != 0 || tile >= tiles) return;
      const Ring ring = ring_at(tile);
      if (tile >= kDepth) ring.wait_empty();
      if (!ptx::elect_one()) return;
      ptx::arrive_expecting(ring.full(), kTile.bytes());
      ptx::copy_bulk(shared + ring.slot * kTile.bytes(), source + int64_t{tile} * kTile.bytes(),
                     kTile.bytes(), ring.full(), ptx::Reuse::kNormal);
    };

    typename Rows::Queries queries;
    Rows rows(block, queries, [&] {
      if (threadIdx.x < kDepth) {
        ptx::init_barrier(ring_at(threadIdx.x).full(), 1);
        ptx::init_barrier(ring_at(threadIdx.x).empty(), kThreads);
        ptx::publish_barriers();
      }
      __syncthreads();
      ptx::wait_for_previous_kernel();
      for (int tile = 0; tile < kDepth - kLag; ++tile) load(tile);
      ptx::prefetch_to_l1(block.sequence.value_scales() + threadIdx.x % kHeadDim);
    });
    // Registers cannot hold Q beside P, so it waits in shared memory.
    const uint32_t fragments = shared + kFragments + 16 * threadIdx.x;
#pragma unroll
    for (int i = 0; i < Rows::kQuerySteps; ++i) {
      ptx::store_vector(fragments + 16 * kThreads * i, queries[i]);
    }

    // A warpgroup's time for a tile is a chain of latencies, so the ring is tended while it would
    // otherwise wait for a product.
    auto wait_for = [&](int tile) {
      if (tile < tiles) ring_at(tile).wait_full();
    };
    wait_for(0);
    typename Rows::Sums sums = {};
    const Range own{block.queries.first + warp / 4 * 64, 64};
    const Turns<kTile.value_bytes == 1> turns(warp / 4);
    rows.for_each_tile(block, own, [&](int tile, auto weigh) {
      const uint32_t stage = shared + ring_at(tile).slot * kTile.bytes();
      Scores scores;
      start_product<int8_t, kTileKeys>(scores, queries, stage);
      const float key_scale =
          __uint_as_float(ptx::load_word(stage + kTile.scales() + threadIdx.x % 4 * 4));
      load(tile + kDepth - kLag);
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      turns.take();

      typename Rows::Weights weights;
      float rescale[2];
      weigh(weights, rescale, scores, key_scale);
      ptx::pin(weights);
      turns.pass();
      // 16-bit weights leave registers for only 64 channels at a time.
      constexpr int kChannels = kTile.value_bytes == 1 ? kHeadDim : 64;
#pragma unroll
      for (int first = 0; first < kHeadDim; first += kChannels) {
        float products[kChannels / 8][4];
        start_product<Value, kHeadDim>(products, weights, stage + kTile.values() + 16 * first);
        if (first == 0) rows.add_weights(weights, rescale), wait_for(tile + 1);
        ptx::wgmma_wait<0>();
        ptx::pin(products);
#pragma unroll
        for (int i = 0; i < Rows::kQuerySteps && first + kChannels == kHeadDim; ++i) {
          ptx::load_vector(queries[i], fragments + 16 * kThreads * i);
        }
#pragma unroll
        for (int j = 0; j < kChannels / 8; ++j) {
          accumulate(sums[first / 8 + j], rescale, products[j]);
        }
      }
      ring_at(tile).release();
    });
    // The others may have tiles left.
#pragma unroll 1
    for (int tile = block.sequence.tiles(own); tile < tiles; ++tile) {
      load(tile + kDepth - kLag);
      wait_for(tile + 1);
      turns.take(), turns.pass();
      ring_at(tile).release();
    }
    turns.finish();
    rows.write(block, sums);
  }

 private:
  // Starts d = a times some rows of b, which has kRows rows in all.
  template <class T, int kRows, int kSteps, class Sums>
  __device__ static void start_product(Sums& d, const uint32_t (&a)[kSteps][4], uint32_t b) {
    const uint64_t rows = ptx::plain_rows(b, 16 * kRows);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) ptx::wgmma<T>(d, a[i], rows + 2 * kRows * i, i > 0);
    ptx::wgmma_commit();
  }
};

}  // namespace jaxq::cuda::attention
