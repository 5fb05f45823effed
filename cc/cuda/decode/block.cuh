// What all the warps of one block of the decode kernel agree on.
#pragma once

#include "cuda/decode/geometry.h"
#include "cuda/operands.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ring.cuh"

namespace jaxq::cuda::decode {

struct Params {
  Problem problem;
  Geometry geometry;
  Layout layout;
};

// The grid's x covers the rows of one matrix, its y x's stack, and its z batches of tokens.
struct Block : Operands {
  const Geometry& geometry;
  const Layout& layout;
  char* shared;
  int tokens;
  int rank;  // In the cluster.
  int first_row, rows;
  int steps;

  __device__ Block(const Params& params, const Batch& its_batch, char* shared_memory)
      : Operands(params.problem, its_batch),
        geometry(params.geometry),
        layout(params.layout),
        shared(shared_memory),
        tokens(batch.tokens),
        rank(blockIdx.x & ((1 << geometry.log_cluster) - 1)),
        first_row((blockIdx.x >> geometry.log_cluster) * geometry.rows),
        rows(min(geometry.rows, weights.n_tiles - first_row)),
        steps(((weights.k - 1) / kStepK >> geometry.log_slices) + 1) {}

  __device__ uint32_t* peaks() const {
    return reinterpret_cast<uint32_t*>(shared + Layout::kPeaks);
  }

  // A stage holds consecutive inputs: this many, from first_input(step) on.
  __device__ int stage_inputs() const { return kStepK << geometry.log_local_slices(); }
  __device__ int first_input(int step) const {
    return ((step << geometry.log_cluster) + rank) * stage_inputs();
  }

  __device__ uint32_t address(int offset) const { return ptx::shared_address(shared) + offset; }
  template <class T>
  __device__ T* at(uint32_t address) const {
    return static_cast<T*>(__cvta_shared_to_generic(address));
  }
  __device__ Ring ring() const { return {address(Layout::kRingBarriers), geometry.depth}; }
  __device__ int stage(int slot) const { return Layout::kStages + slot * layout.stage_bytes; }
};

}  // namespace jaxq::cuda::decode
