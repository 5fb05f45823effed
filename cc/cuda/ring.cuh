// The barriers of a ring of stages in shared memory, which loaders fill and consumers empty.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace jaxq::cuda {

// One warp's position in the ring.
struct Ring {
  uint32_t barriers;  // A full and an empty barrier for each stage.
  int depth;
  int slot = 0;
  uint32_t lap = 0;  // Modulo 2.

  __device__ uint32_t full() const { return barriers + 16 * slot; }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ void wait_full() const { ptx::wait_barrier(full(), lap); }
  __device__ void wait_empty() const { ptx::wait_barrier(empty(), lap ^ 1); }

  // Every lane arrives when it has finished reading. That is no slower than one lane for the warp,
  // which racecheck would report as a race.
  __device__ void release() const { ptx::arrive(empty()); }

  // Calls body(the lap's first stage) on each of the first `stages` stages while it is full.
  // Counting laps in a loop of their own keeps the inner one short.
  template <class Body>
  __device__ void consume(int stages, Body body) {
#pragma unroll 1
    for (int first = 0; stages > 0; stages -= depth, first += depth, lap ^= 1) {
#pragma unroll 1
      for (slot = 0; slot < min(stages, depth); ++slot) wait_full(), body(first), release();
    }
  }

  // `stages` is at most the depth.
  __device__ void advance(int stages = 1) {
    slot += stages;
    if (slot >= depth) slot -= depth, lap ^= 1;
  }
};

}  // namespace jaxq::cuda
