// A warp's accumulators for mma.sync, and the products that go into them.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"

namespace jaxq::cuda {

// mma results for kRows tiles of channels by kTiles tiles of 8 tokens. Of each tile, lane 4g + t
// holds element i for channel 2g + i / 2 and token 2t + i % 2.
template <class Encoder, int kRows, int kTiles>
struct Sums {
  using Sum = typename Encoder::Sum;
  static constexpr bool kHighAndLow = std::is_same_v<Sum, int> && Encoder::kPlanes == 2;

  Sum planes[kHighAndLow ? 2 : 1][kRows][kTiles][4] = {};

  // An integer sum is exact.
  __device__ auto at(int row, int tile, int i) const {
    if constexpr (kHighAndLow) {
      return int64_t{256} * planes[0][row][tile][i] + planes[1][row][tile][i];
    } else {
      return planes[0][row][tile][i];
    }
  }

  // A span is short enough for 32 bits.
  __device__ Sum span_sum(int tile, int i, int row = 0) const { return Sum(at(row, tile, i)); }

  // Adds kSteps products. fragment(a, row, step) gives A, and tokens(tile, plane, step) this lane's
  // address for ldmatrix: of token `lane % 8`, and lane / 8 * 16 bytes into the step. A second mma
  // adds any `addend` fragment to A.
  template <int kSteps, class Fragment, class Tokens>
  __device__ void add(Fragment fragment, Tokens tokens, const uint32_t* addend = nullptr) {
    constexpr int kAtOnce = kSteps % 2 ? 1 : 2;
#pragma unroll
    for (int step = 0; step < kSteps; step += kAtOnce) {
      uint32_t a[kRows * kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kRows * kAtOnce; ++i) fragment(a[i], i / kAtOnce, step + i % kAtOnce);
#pragma unroll
      for (int i = 0; i < Encoder::kPlanes * kTiles; ++i) {
        const int plane = i / kTiles, tile = i % kTiles;
        uint32_t b[2 * kAtOnce];
        ptx::load_matrices(b, tokens(tile, plane, step));
#pragma unroll
        for (int j = 0; j < kRows * kAtOnce; ++j) {
          const uint32_t b0 = b[j % kAtOnce * 2], b1 = b[j % kAtOnce * 2 + 1];
          multiply(plane, j / kAtOnce, tile, a[j], b0, b1);
          if (addend) {
            multiply(plane, j / kAtOnce, tile, {addend[0], addend[1], addend[2], addend[3]}, b0,
                     b1);
          }
        }
      }
    }
  }

 private:
  __device__ void multiply(int plane, int row, int tile, const uint32_t (&a)[4], uint32_t b0,
                           uint32_t b1) {
    if constexpr (kHighAndLow) {
      if (plane == 1) return ptx::mma<uint8_t>(planes[1][row][tile], a, b0, b1);
    }
    ptx::mma<typename Encoder::Element>(planes[0][row][tile], a, b0, b1);
  }
};

}  // namespace jaxq::cuda
