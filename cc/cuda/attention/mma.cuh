// Attention for sm_80 and every later card: cp.async, ldmatrix and mma.sync.
//
// Eight warps of 16 queries work on one tile while the next arrives.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda::attention {

template <int kHeadDim, class Value>
class MmaBlock {
  using Rows = Softmax<kHeadDim, Value>;
  static constexpr TileLayout kTile = Rows::kTile;
  // The compiler would start all the products with V at once, and a large head lacks the registers
  // for that. So each waits for an earlier one.
  static constexpr int kProductsAtOnce = kHeadDim > 64 && std::is_same_v<Value, half> ? 5 : 8;

 public:
  static constexpr int kThreads = 256, kQueries = kThreads / 2, kSharedBytes = 2 * kTile.bytes();
  static constexpr bool kCompiles = kArchitecture >= std::max(80, kFirstToMultiply<Value>);
  static_assert(kSharedBytes <= 99 * 1024, "every card from sm_80 on has this much");

  __device__ static void run(const Problem& problem, uint32_t shared) {
    const auto block = QueryBlock::of_this_block(problem, kQueries);
    const int tiles = block.sequence.tiles(block.queries);
    auto stage = [&](int tile) { return shared + tile % 2 * kTile.bytes(); };
    auto load = [&](int tile) {
      if (tile >= tiles) return;
      const char* source = block.sequence.workspace() + int64_t{tile} * kTile.bytes();
      for (int at = 16 * threadIdx.x; at < kTile.scales() + 16; at += 16 * kThreads) {
        ptx::copy_async(stage(tile) + at, source + at);
      }
    };

    typename Rows::Queries queries;
    Rows rows(block, queries, [&] { ptx::wait_for_previous_kernel(), load(0); });
    typename Rows::Sums sums = {};
    rows.for_each_tile(block, block.queries, [&](int tile, auto weigh) {
      ptx::wait_all_copies();
      __syncthreads();
      load(tile + 1);

      Scores scores = {};
#pragma unroll
      for (int j = 0; j < kTileKeys / 8; ++j) {
        multiply<int8_t, kTileKeys>(scores[j], queries, stage(tile), j);
      }
      const float key_scale =
          __uint_as_float(ptx::load_word(stage(tile) + kTile.scales() + threadIdx.x % 4 * 4));
      typename Rows::Weights weights;
      float rescale[2];
      weigh(weights, rescale, scores, key_scale);
      rows.add_weights(weights, rescale);

#pragma unroll
      for (int j = 0; j < kHeadDim / 8; ++j) {
        uint32_t values = stage(tile) + kTile.values();
        if (j >= kProductsAtOnce) values = after(sums[j - kProductsAtOnce][3], values, problem);
        float products[4] = {};
        multiply<Value, kHeadDim>(products, weights, values, j);
        accumulate(sums[j], rescale, products);
      }
    });
    rows.write(block, sums);
  }

 private:
  // The same address, once `sum` is known. The sign bit is a zero that the compiler does not know
  // of.
  __device__ static uint32_t after(float sum, uint32_t address, const Problem& problem) {
    return address | (__float_as_uint(sum) & problem.heads >> 31);
  }

  // d += a times rows 8j to 8j + 7 of b, which has kRows rows.
  template <class T, int kRows, int kSteps, class Sum>
  __device__ static void multiply(Sum (&d)[4], const uint32_t (&a)[kSteps][4], uint32_t b, int j) {
    // With the lane's part apart, the addresses differ by constants and take one register.
    const uint32_t own = b + 16 * (threadIdx.x % 32 / 8 * kRows + threadIdx.x % 8);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint32_t matrices[4];
      ptx::load_matrices(matrices, own + 16 * (2 * step * kRows + 8 * j));
      ptx::mma<T>(d, a[step], matrices[0], matrices[1]);
      ptx::mma<T>(d, a[step + 1], matrices[2], matrices[3]);
    }
  }
};

}  // namespace jaxq::cuda::attention
