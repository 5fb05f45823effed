// One head of keys in one row of the batch: where its arrays lie, and how new tokens come in.
#pragma once

#include "cuda/cached/elements.cuh"
#include "cuda/inputs.cuh"

namespace jaxq::cuda::cached {

struct Range {
  int begin, end;

  __device__ int size() const { return end - begin; }
};

struct Head {
  const Problem& problem;
  int index;  // Over the batch and the heads of keys.
  int batch_row, kv_head;
  int old_length, new_tokens;

  __device__ Head(const Problem& its_problem, int its_index)
      : problem(its_problem),
        index(its_index),
        batch_row(index / problem.kv_heads),
        kv_head(index % problem.kv_heads),
        old_length(problem.lengths[batch_row]),
        new_tokens(problem.new_lengths ? min(max(problem.new_lengths[batch_row], 0), problem.tokens)
                                       : problem.tokens) {}

  __device__ bool overflows() const {
    return old_length < 0 || old_length > problem.capacity - new_tokens;
  }

  __device__ int new_length() const { return min(old_length, INT32_MAX - new_tokens) + new_tokens; }

  // The positions that a row attends to. Padding attends to none.
  __device__ Range seen_by(int row) const {
    const int token = row / problem.group_heads, end = old_length + token + 1;
    return token < new_tokens ? Range{max(end - problem.window, 0), end} : Range{0, 0};
  }

  // These three count vectors of head_dim: in the cache, in k and v, and in q and the result.
  __device__ int64_t slot(int position) const {
    return int64_t{index} * problem.capacity + position;
  }

  __device__ int64_t token_index(int token) const {
    return (int64_t{batch_row} * problem.tokens + token) * problem.kv_heads + kv_head;
  }

  __device__ int64_t row_index(int row) const {
    return token_index(row / problem.group_heads) * problem.group_heads + row % problem.group_heads;
  }
};

// Eight dims of a new vector, from `dim` on. They are rotated unless `position` is negative.
__device__ __forceinline__ void load_rotated(float (&values)[8], const Problem& problem,
                                             const void* array, int64_t vector, int dim,
                                             int position) {
  const int64_t first = vector * problem.head_dim + dim;
  const EightFloats own(array, problem.dtype, first);
  const int pairs = problem.rotary_pairs;
  if (position < 0 || dim >= 2 * pairs) return own.unpack(values, problem.dtype);

  const bool is_first = dim < pairs;
  const int64_t angle = int64_t{position} * pairs + (is_first ? dim : dim - pairs);
  const EightFloats other(array, problem.dtype, first + (is_first ? pairs : -pairs));
  float partners[8], cos[8], sin[8];
  EightFloats(problem.cos, DType::kF32, angle).unpack(cos, DType::kF32);
  EightFloats(problem.sin, DType::kF32, angle).unpack(sin, DType::kF32);
  own.unpack(values, problem.dtype), other.unpack(partners, problem.dtype);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = __fadd_rn(__fmul_rn(values[i], cos[i]),
                          __fmul_rn(is_first ? -partners[i] : partners[i], sin[i]));
  }
}

// For a whole block. Brings `rows` of the queries to shared memory, and appends the keys and values
// of the new `tokens` to the cache. They are one list of jobs, so that their latencies overlap.
// `dim` is that of the Layout.
template <class Element>
__device__ __forceinline__ void bring_in(const Head& head, int dim, Range rows, char* queries,
                                         Range tokens) {
  const Problem& problem = head.problem;
  const int lanes = dim / 8, first_dim = threadIdx.x % lanes * 8;
  const int jobs = rows.size() + 2 * tokens.size();
#pragma unroll 1
  for (int first = 0; first < jobs; first += kThreads / lanes) {
    const int job = first + threadIdx.x / lanes, appended = job - rows.size();
    const bool is_query = appended < 0, is_value = !is_query && appended % 2;
    const bool exists = job < jobs && first_dim < problem.head_dim;
    const int row = rows.begin + job;
    const int token = is_query ? row / problem.group_heads : tokens.begin + appended / 2;

    float values[8] = {};
    if (exists) {
      const void* array = is_query ? problem.q : is_value ? problem.v : problem.k;
      load_rotated(values, problem, array, is_query ? head.row_index(row) : head.token_index(token),
                   first_dim, is_value ? -1 : head.old_length + token);
    }
    const uint32_t peak = Element::kScaled ? max_over_lanes(Inputs::peak_bits(values), lanes) : 0;
    if (is_query) {
      Element::store_query(queries + job * Layout{dim}.query_pitch(), first_dim, values);
    } else {
      const int64_t slot = head.slot(head.old_length + token);
      char* vector =
          (is_value ? problem.values : problem.keys) + slot * problem.head_dim * Element::kBytes;
      const float scale =
          Element::store({vector, first_dim, 0, exists}, values, __uint_as_float(peak));
      if (Element::kScaled && exists && first_dim == 0) {
        (is_value ? problem.value_scales : problem.key_scales)[slot] = scale;
      }
    }
  }
}

}  // namespace jaxq::cuda::cached
