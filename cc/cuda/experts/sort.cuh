// Sorts the rows by expert, stably, and copies each token to its rows' places.
//
// Every block counts all the choices for itself. That is little beside its share of the copying,
// and spares a launch and any waiting for other blocks.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/experts/problem.h"
#include "cuda/launch.cuh"

namespace jaxq::cuda::experts {

constexpr int kSortThreads = 512;
static_assert(kMaxTop <= kSortThreads, "a block places all of a token's rows at once");

struct Sort {
  Routing routing;
  const uint4* x;  // [tokens, vectors]
  uint4* sorted;   // [rows, vectors]. Rows of no expert come last, and are not written.
  int32_t *group_sizes, *places;
  int vectors;
  int block_tokens;
};

// Counts each expert's rows before `first_row`, and those from there on.
__device__ __forceinline__ void count_rows(const Routing& routing, int first_row, int* before,
                                           int* after) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int first = threadIdx.x; first < routing.rows(); first += kInFlight * kSortThreads) {
    int32_t choices[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kSortThreads;
      choices[i] = row < routing.rows() ? routing.choices[row] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      int* counts = first + i * kSortThreads < first_row ? before : after;
      if (routing.is_expert(choices[i])) atomicAdd(counts + choices[i], 1);
    }
  }
}

// Turns `before` into the place of this block's first row of each expert.
__device__ __forceinline__ void find_starts(const Sort& sort, int* before, const int* after) {
  constexpr int kWarps = kSortThreads / 32;
  __shared__ int warp_rows[kWarps];
  const int experts = sort.routing.experts, warp = threadIdx.x / 32;
  int earlier = 0;
#pragma unroll 1
  for (int first = 0; first < experts; first += kSortThreads) {
    const int expert = first + threadIdx.x;
    const int size = expert < experts ? before[expert] + after[expert] : 0;
    const int through = scan_lanes(size, [](int a, int b) { return a + b; });
    if (threadIdx.x % 32 == 31) warp_rows[warp] = through;
    __syncthreads();
    int start = earlier + through - size;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      earlier += warp_rows[other];
      if (other < warp) start += warp_rows[other];
    }
    if (expert < experts) {
      before[expert] += start;
      if (blockIdx.x == 0) sort.group_sizes[expert] = size;
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kSortThreads) sort_kernel(JAXQ_GRID_CONSTANT const Sort sort) {
  ptx::let_next_kernel_start();
  extern __shared__ int counters[];
  __shared__ int32_t choices[kSortThreads], places[kSortThreads];
  const Routing& routing = sort.routing;
  const int thread = threadIdx.x, top = routing.top;
  const int begin = blockIdx.x * sort.block_tokens;
  const int end = min(begin + sort.block_tokens, routing.tokens);

  // The block's tokens are one stretch of x. Each thread stays a few vectors ahead in it.
  constexpr int kAhead = 2;
  auto fetch = [&](int token, int index) {
    const int64_t at = int64_t{token} * sort.vectors + index;
    return at < int64_t{end} * sort.vectors ? sort.x[at] : uint4{};
  };
  uint4 ahead[kAhead];
  int32_t choice;
  auto start_round = [&](int token) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = fetch(token, thread + i * kSortThreads);
    choice = thread < (end - token) * top ? routing.choices[token * top + thread] : -1;
  };
  start_round(begin);

  int *next = counters, *after = counters + routing.experts;
  for (int i = thread; i < 2 * routing.experts; i += kSortThreads) counters[i] = 0;
  __syncthreads();
  count_rows(routing, begin * top, next, after);
  __syncthreads();
  find_starts(sort, next, after);

  // A round takes as many tokens as leave a thread for each row.
#pragma unroll 1
  for (int first = begin; first < end; first += kSortThreads / top) {
    if (first != begin) start_round(first);
    const int tokens = min(end - first, kSortThreads / top);
    const bool has_place = thread < tokens * top && routing.is_expert(choice);
    choices[thread] = choice;
    __syncthreads();
    int place = -1;
    if (has_place) {
      place = next[choice];
#pragma unroll 8
      for (int other = 0; other < thread; ++other) place += choices[other] == choice;
    }
    places[thread] = place;
    if (thread < tokens * top) sort.places[first * top + thread] = place;
    __syncthreads();
    if (has_place) atomicAdd(next + choice, 1);

#pragma unroll 1
    for (int base = thread; base < tokens * sort.vectors; base += kAhead * kSortThreads) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int index = base + i * kSortThreads, token = index / sort.vectors;
        if (token >= tokens) break;
        const uint4 vector = ahead[i];
        ahead[i] = fetch(first, index + kAhead * kSortThreads);
        uint4* column = sort.sorted + index % sort.vectors;
#pragma unroll 4
        for (int slot = 0; slot < top; ++slot) {
          const int64_t row = places[token * top + slot];
          if (row >= 0) column[row * sort.vectors] = vector;
        }
      }
    }
  }
}

// It does not start early, since the kernel before is XLA's.
inline cudaError_t launch_sort(const Layer& layer, const Device& device, cudaStream_t stream) {
  const Routing& routing = layer.routing;
  const Matmul& up = layer.ups[0];
  const Sort sort{routing,
                  static_cast<const uint4*>(layer.x),
                  static_cast<uint4*>(const_cast<void*>(up.x)),
                  layer.group_sizes,
                  layer.places,
                  up.weights.k * size_of(layer.dtype()) / int(sizeof(uint4)),
                  ceil_div(routing.tokens, device.multiprocessors)};
  const dim3 grid(ceil_div(routing.tokens, sort.block_tokens));
  return launch(sort_kernel, sort, {grid, kSortThreads, 8 * routing.experts}, device, stream);
}

}  // namespace jaxq::cuda::experts
