// A GEMM's parameters, and the part of the work that each of its jobs stands for.
#pragma once

#include "cuda/operands.cuh"
#include "cuda/plan.h"

namespace jaxq::cuda::gemm {

struct Params {
  Geometry geometry;
  Layout layout;
  Staged staged;
  char* exchange;
  // A column is the channels of a job. Each part has its own, and absent parts have none.
  unsigned first_columns[kMaxParts], columns;
  int rank_steps;           // Of kPadK inputs, in a split job. The first ranks may have one more.
  unsigned batches;         // Of one matrix of x.
  Matmul parts[kMaxParts];  // A plain matmul is the first. What they share is read there.
};

// `parts` share x, and each has a result of its own.
inline Params params_of(const Matmul* parts, int count, const Staged& staged, char* exchange,
                        const Plan& plan) {
  Params params{plan.gemm, plan.gemm_layout, staged, exchange};
  params.rank_steps = ceil_div(parts[0].weights.k, kPadK) / plan.gemm.split;
  params.batches = count_batches(parts[0], plan.gemm.tokens);
  for (int part = 0; part < kMaxParts; ++part) {
    params.first_columns[part] = params.columns;
    if (part >= count) continue;
    params.parts[part] = parts[part];
    params.columns += ceil_div(parts[part].weights.n, kTileN * plan.gemm.job_rows());
  }
  return params;
}

// One block's share of a job.
struct alignas(16) Job {
  static constexpr int kWhole = -1;

  Batch batch;
  int part, first_row;
  int first_input, end_input;  // Multiples of kPadK.
  int rank;                    // Among the jobs that share K, or kWhole.
  int first_mailbox;           // Of rank 0.

  __device__ Operands operands(const Params& params) const {
    return {params.parts[part], params.staged, batch};
  }
};

// For a whole warp.
__device__ __forceinline__ Job find_job(const Params& params, unsigned index, int peer = 0) {
  // Tiles are taken in bands of this many tokens, whose x stays in L2 while the weights pass.
  constexpr unsigned kBandTokens = 2048;
  const Geometry& g = params.geometry;
  const Matmul& matmul = params.parts[0];
  const unsigned steps = ceil_div(unsigned(matmul.weights.k), kPadK);

  Job job{{}, 0, 0, 0, int(steps * kPadK), Job::kWhole};
  unsigned tile = index;
  if (index >= g.whole_jobs) {
    const unsigned shared_tile = g.divide_by_split(index - g.whole_jobs);
    tile = g.whole_jobs + shared_tile;
    job.rank = index - g.whole_jobs - shared_tile * g.split;
    auto first_input = [&](int rank) {
      return (rank * params.rank_steps + min(rank, int(steps) - params.rank_steps * g.split)) *
             kPadK;
    };
    job.first_input = first_input(job.rank), job.end_input = first_input(job.rank + 1);
    job.first_mailbox = shared_tile * g.split * g.job_rows() + peer * g.rows;
  }

  const unsigned down = params.batches, across = params.columns;
  unsigned column = tile;
  if (matmul.group_sizes) {
    column = tile % across;
    job.batch = find_ragged_batch(matmul, tile / across, g.tokens);
  } else if (down == 1 && tile < across) {  // Without divisions, which delay the first copy.
    job.batch = dense_batch(matmul, 0, 0, g.tokens);
  } else {
    const unsigned band = kBandTokens / g.tokens;
    const unsigned matrix = tile / (down * across), in_matrix = tile % (down * across);
    const unsigned top = in_matrix / (band * across) * band, height = min(band, down - top);
    const unsigned in_band = in_matrix - top * across;
    column = in_band / height;
    job.batch = dense_batch(matmul, matrix, top + in_band % height, g.tokens);
  }
  job.part = (column >= params.first_columns[1]) + (column >= params.first_columns[2]);
  job.first_row = (column - params.first_columns[job.part]) * g.job_rows() + peer * g.rows;
  return job;
}

}  // namespace jaxq::cuda::gemm
