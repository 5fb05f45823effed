// What all the warps of one block of the decode kernel agree on.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/decode/geometry.h"
#include "cuda/ptx/memory.cuh"
#include "cuda/ring.cuh"
#include "cuda/staged.h"

namespace jaxq::cuda::decode {

struct Params {
  Problem problem;
  Geometry geometry;
  Layout layout;
};

// The grid's x covers the rows of one matrix, its y x's stack, and its z batches of tokens.
struct Block {
  const Matmul& matmul;
  const Staged& staged;
  const Weights& weights;
  const Geometry& geometry;
  const Layout& layout;
  char* shared;
  Batch batch;
  int tokens;
  int rank;  // In the cluster.
  int first_row, rows;
  int steps;

  __device__ Block(const Params& params, const Batch& its_batch, char* shared_memory)
      : matmul(params.problem.matmul),
        staged(params.problem.staged),
        weights(matmul.weights),
        geometry(params.geometry),
        layout(params.layout),
        shared(shared_memory),
        batch(its_batch),
        tokens(batch.tokens),
        rank(blockIdx.x & ((1 << geometry.log_cluster) - 1)),
        first_row((blockIdx.x >> geometry.log_cluster) * geometry.rows),
        rows(min(geometry.rows, weights.n_tiles - first_row)),
        steps(((weights.k - 1) / kStepK >> geometry.log_slices) + 1) {}

  __device__ int64_t matrix() const { return batch.matrix; }

  __device__ int first_token() const { return batch.first_token; }

  // The row of x and of the result.
  __device__ int64_t token_row(int token) const { return batch.row(matmul, token); }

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
