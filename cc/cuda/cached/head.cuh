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
  int batch_row, kv_head;
  int index;  // Over both.
  int old_length, new_tokens;

  __device__ Head(const Problem& its_problem, int its_batch_row, int its_kv_head)
      : problem(its_problem),
        batch_row(its_batch_row),
        kv_head(its_kv_head),
        index(batch_row * problem.kv_heads + kv_head),
        old_length(problem.lengths[batch_row]),
        new_tokens(problem.new_lengths ? min(max(problem.new_lengths[batch_row], 0), problem.tokens)
                                       : problem.tokens) {}

  __device__ bool overflows() const {
    return old_length < 0 || old_length > problem.capacity - new_tokens;
  }

  __device__ int new_length() const { return min(old_length, INT32_MAX - new_tokens) + new_tokens; }

  __device__ int token_of(int row) const { return __umulhi(2 * row, problem.group_inverse); }
  __device__ int query_head(int row) const {
    return (kv_head - token_of(row)) * problem.group_heads + row;
  }

  // The positions that a row attends to. Padding attends to none.
  __device__ Range seen_by(int row) const {
    const int token = token_of(row), end = old_length + token + 1;
    return token < new_tokens ? Range{max(end - problem.window, 0), end} : Range{0, 0};
  }

  // These three count vectors of head_dim: in the cache, in k and v, and in q and the result.
  __device__ int64_t slot(int position) const {
    return int64_t{index} * problem.capacity + position;
  }

  __device__ int token_index(int token) const {
    return (batch_row * problem.tokens + token) * problem.kv_heads + kv_head;
  }

  __device__ int row_index(int row) const {
    return (token_index(token_of(row)) - token_of(row)) * problem.group_heads + row;
  }
};

// Eight dims of a new vector on their way from memory, and what their rotation needs.
class NewDims {
 public:
  NewDims() = default;

  // They are rotated unless `position` is negative.
  __device__ NewDims(const Problem& problem, const void* array, int64_t vector, int dim,
                     int position) {
    const int64_t first = vector * problem.head_dim + dim;
    const int pairs = problem.rotary_pairs;
    own_ = {array, problem.dtype, first};
    if (position < 0 || dim >= 2 * pairs) return;
    sign_ = dim < pairs ? -1 : 1;
    const int64_t angle = int64_t{position} * pairs + (dim < pairs ? dim : dim - pairs);
    partners_ = {array, problem.dtype, first - sign_ * pairs};
    cos_ = {problem.cos, DType::kF32, angle}, sin_ = {problem.sin, DType::kF32, angle};
  }

  __device__ void unpack(float (&values)[8], DType dtype) const {
    own_.unpack(values, dtype);
    if (sign_ == 0) return;
    float partners[8], cos[8], sin[8];
    partners_.unpack(partners, dtype), cos_.unpack(cos, DType::kF32), sin_.unpack(sin, DType::kF32);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = fmaf(sign_, __fmul_rn(partners[i], sin[i]), __fmul_rn(values[i], cos[i]));
    }
  }

 private:
  EightFloats own_, partners_, cos_, sin_;
  int sign_ = 0;
};

// For a whole block. Brings `rows` of the queries to shared memory, and appends the keys and values
// of the new `tokens` to the cache. They are one list of jobs, so that their latencies overlap.
// `dim` is that of the Layout. Each warp calls meanwhile() at least once, with its loads in flight.
template <class Element, class Meanwhile>
__device__ __forceinline__ void bring_in(const Head& head, int dim, Range rows, char* queries,
                                         Range tokens, Meanwhile meanwhile) {
  const Problem& problem = head.problem;
  const int lanes = dim / 8, first_dim = threadIdx.x % lanes * 8;
  const int jobs = rows.size() + 2 * tokens.size();
#pragma unroll 1
  for (int first = 0; first < jobs; first += blockDim.x / lanes) {
    const int job = first + threadIdx.x / lanes, appended = job - rows.size();
    const bool is_query = appended < 0, is_value = !is_query && appended % 2;
    const bool exists = job < jobs && first_dim < problem.head_dim;
    const int row = rows.begin + job;
    const int token = is_query ? head.token_of(row) : tokens.begin + appended / 2;

    NewDims dims;
    if (exists) {
      const void* array = is_query ? problem.q : is_value ? problem.v : problem.k;
      dims = {problem, array, is_query ? head.row_index(row) : head.token_index(token), first_dim,
              is_value ? -1 : head.old_length + token};
    }
    meanwhile();
    if (__all_sync(~0u, job >= jobs)) break;

    float values[8];
    dims.unpack(values, problem.dtype);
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
