// What all the warps of one block of the decode kernel agree on.
#pragma once

#include "cuda/decode/geometry.h"
#include "cuda/epilogue.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ring.cuh"

namespace jaxq::cuda::decode {

// For ptx::sync_warps.
constexpr int kConsumersBarrier = 1, kPeaksBarrier = 2, kFirstSliceBarrier = 3;

// The shared addresses of one step's operands.
struct Stage {
  uint32_t weights, inputs;
};

struct Params {
  Problem problem;
  Geometry geometry;
  Layout layout;
};

// What every block reads comes first, in few lines of the constant cache.
struct FusedParams {
  Geometry geometry;
  Layout layout;
  int first_clusters[kMaxParts];  // Of each part, or the end of the grid if it has none.
  FusedProblem problem;
};

template <class AnyParams>
constexpr bool kIsFused = std::is_same_v<AnyParams, FusedParams>;

// The grid's x covers the rows of one matrix, its y x's stack, and its z batches of tokens. In a
// fused call with choices, y is the token and z its choice.
struct Block : Operands {
  const Geometry& geometry;
  const Layout& layout;
  char* shared;
  uint32_t shared_address;
  // A constant in each kernel, so one for plain matmuls has no code for the fusions.
  const FusedMatmul* fused;
  int log_sides;
  int tokens;
  int rank;  // In the cluster.
  int first_row, rows;
  int steps;

  __device__ Block(const Params& params, const Batch& its_batch, char* shared_memory)
      : Block(params, {params.problem, its_batch}, shared_memory, nullptr, 0) {}

  __device__ Block(const FusedParams& params, const Batch& its_batch, char* shared_memory)
      : Block(params, its_batch, shared_memory,
              (cluster(params) >= params.first_clusters[1]) +
                  (cluster(params) >= params.first_clusters[2])) {
    __builtin_assume(fused != nullptr);
  }

  __device__ const char* staged_x() const {
    return fused ? staged.x + blockIdx.y * staged.pitch : Operands::staged_x();
  }

  // A gate's second side is the next part.
  __device__ Operands side(int index) const { return {(&matmul)[index], staged, batch}; }

  // The consumers' rows count on through the sides.
  __device__ int stage_rows() const { return geometry.rows << log_sides; }
  __device__ int side_of(int row) const { return log_sides && row >= geometry.rows; }

  // This block finishes every cluster-th row, from its rank on.
  __device__ int finished_rows() const {
    return (geometry.rows + (1 << geometry.log_cluster) - 1 - rank) >> geometry.log_cluster;
  }
  __device__ int finished_channel(int row) const {
    return (first_row + (row << geometry.log_cluster) + rank) * kTileN;
  }
  __device__ float* finished_token_scales() const {
    return reinterpret_cast<float*>(shared + Layout::kTokenScales);
  }
  __device__ Epilogue::Ready* epilogues(int side) const {
    return reinterpret_cast<Epilogue::Ready*>(shared + layout.epilogues) +
           side * finished_rows() * kTileN;
  }

  __device__ bool norms_inputs() const { return fused && !staged.x; }
  // The shares of a token's sum of squares. A norm needs no peaks, and takes their place.
  __device__ float* squares(int token) const {
    return reinterpret_cast<float*>(peaks()) + 4 * token;
  }

  __device__ uint32_t* peaks() const {
    return reinterpret_cast<uint32_t*>(shared + Layout::kPeaks);
  }

  // A stage holds consecutive inputs: this many, from first_input(step) on.
  __device__ int stage_inputs() const { return kStepK << geometry.log_local_slices(); }
  __device__ int first_input(int step) const {
    return ((step << geometry.log_cluster) + rank) * stage_inputs();
  }

  __device__ uint32_t address(int offset) const { return shared_address + offset; }
  template <class T>
  __device__ T* at(uint32_t address) const {
    return static_cast<T*>(__cvta_shared_to_generic(address));
  }
  __device__ uint32_t shared_levels(int side) const {
    return address(layout.levels + side * kSharedLevelsBytes);
  }
  __device__ Ring ring() const { return {address(Layout::kRingBarriers), geometry.depth}; }
  __device__ int stage(int slot) const { return Layout::kStages + slot * layout.stage_bytes; }
  __device__ int encoded_stage(int slot) const {
    return layout.encoded + slot * layout.encoded_bytes;
  }
  __device__ uint32_t sum_barrier() const { return address(Layout::kSumBarrier); }
  __device__ uint32_t epilogue_barrier() const { return address(Layout::kEpilogueBarrier); }

 private:
  template <class AnyParams>
  __device__ static int cluster(const AnyParams& params) {
    return blockIdx.x >> params.geometry.log_cluster;
  }

  __device__ Block(const FusedParams& params, const Batch& its_batch, char* shared_memory,
                   int its_part)
      : Block(params, {params.problem.fused.parts[its_part], params.problem.staged, its_batch},
              shared_memory, &params.problem.fused, params.first_clusters[its_part]) {}

  template <class AnyParams>
  __device__ Block(const AnyParams& params, const Operands& operands, char* shared_memory,
                   const FusedMatmul* its_fused, int first_cluster)
      : Operands(operands),
        geometry(params.geometry),
        layout(params.layout),
        shared(shared_memory),
        shared_address(ptx::shared_address_anew(shared)),
        fused(its_fused),
        log_sides(kIsFused<AnyParams> ? geometry.log_sides : 0),
        tokens(batch.tokens),
        rank(kHasClusters ? blockIdx.x & ((1 << geometry.log_cluster) - 1) : 0),
        first_row((cluster(params) - first_cluster) * geometry.rows),
        rows(min(geometry.rows, Operands::rows() - first_row)),
        steps(((weights.k - 1) / kStepK >> geometry.log_slices) + 1) {}
};

}  // namespace jaxq::cuda::decode
