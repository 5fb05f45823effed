// A record is one row's attention over some keys, not yet divided by its total. Records merge.
#pragma once

#include <cfloat>

#include "cuda/cached/problem.h"
#include "cuda/ptx/math.cuh"

namespace jaxq::cuda::cached {

constexpr float kLog2E = 1.4426950408889634f;

// Four dims of a record. In memory, the peak and the total follow all of the row's dims.
struct Record {
  float4 sums = {};       // Of values, times 2^(logit - peak).
  float peak = -FLT_MAX;  // The largest logit, in base 2.
  float total = 0;        // Of 2^(logit - peak).

  __device__ static Record load(const float* row, int dims, int dim) {
    const float2 header = *reinterpret_cast<const float2*>(row + dims);
    return {*reinterpret_cast<const float4*>(row + dim), header.x, header.y};
  }

  __device__ void store(float* row, int dims, int dim) const {
    *reinterpret_cast<float4*>(row + dim) = sums;
    if (dim == 0) *reinterpret_cast<float2*>(row + dims) = {peak, total};
  }

  // Takes in records term(0) to term(count - 1). It asks for kAtOnce before it needs any.
  template <int kAtOnce, class Term>
  __device__ void merge(int count, Term term) {
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      Record terms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) terms[i] = term(first + i);
      }
      Record merged{{}, peak};
#pragma unroll
      for (const Record& record : terms) merged.peak = fmaxf(merged.peak, record.peak);
      merged.add(*this);
#pragma unroll
      for (const Record& record : terms) merged.add(record);
      *this = merged;
    }
  }

 private:
  __device__ void add(const Record& lower) {
    const float weight = ptx::exp2(lower.peak - peak);
    sums = {fmaf(lower.sums.x, weight, sums.x), fmaf(lower.sums.y, weight, sums.y),
            fmaf(lower.sums.z, weight, sums.z), fmaf(lower.sums.w, weight, sums.w)};
    total = fmaf(lower.total, weight, total);
  }
};

}  // namespace jaxq::cuda::cached
