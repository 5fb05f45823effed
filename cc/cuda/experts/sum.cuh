// Adds up each token's weighted rows, in float32 and in the order of its choices.
#pragma once

#include "cuda/experts/vectors.cuh"

namespace jaxq::cuda::experts {

constexpr int kSumThreads = 128;

struct Sum {
  Routing routing;
  const int32_t* places;  // Null if the rows were not sorted.
  const void* rows;       // [rows, n]
  void* out;              // [tokens, n]
  DType out_dtype;
  int n;
};

template <DType kDType>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(JAXQ_GRID_CONSTANT const Sum sum) {
  constexpr int kInFlight = 8;
  const Routing& routing = sum.routing;
  const Position at(int64_t{blockIdx.x} * kSumThreads + threadIdx.x, sum.n);
  if (at.row >= routing.tokens) return;

  const int begin = int(at.row) * routing.top, end = begin + routing.top;
  float totals[kVector] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight) {
    // The call's own operands are ready before the kernel before has ended.
    int32_t choices[kInFlight], places[kInFlight];
    uint32_t weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      places[i] = min(first + i, end - 1);
      choices[i] = routing.choices[places[i]];
      weights[i] = load_bits(routing.weights, routing.weights_dtype, places[i]);
    }
    ptx::wait_for_previous_kernel();

    if (sum.places) {
#pragma unroll
      for (int32_t& place : places) place = sum.places[place];
    }
    auto counts = [&](int i) { return first + i < end && routing.is_expert(choices[i]); };
    EightFloats rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (counts(i)) rows[i] = {sum.rows, kDType, int64_t{places[i]} * sum.n + at.column};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = counts(i) ? to_float(weights[i], routing.weights_dtype) : 0;
      float values[kVector];
      rows[i].unpack(values, kDType);
#pragma unroll
      for (int j = 0; j < kVector; ++j) totals[j] = fmaf(weight, values[j], totals[j]);
    }
  }
  store_vector(sum.out, sum.out_dtype, at.row * sum.n + at.column, totals);
}

inline cudaError_t launch_sum(const Layer& layer, bool is_sorted, const Device& device,
                              cudaStream_t stream) {
  const DType dtype = layer.dtype();
  const Sum sum{layer.routing,   is_sorted ? layer.places : nullptr,
                layer.down.out,  layer.out,
                layer.out_dtype, layer.down.weights.n};
  const auto kernel = dtype == DType::kBF16  ? sum_kernel<DType::kBF16>
                      : dtype == DType::kF16 ? sum_kernel<DType::kF16>
                                             : sum_kernel<DType::kF32>;
  return launch(kernel, sum, shape_for(layer.routing.tokens, sum.n, kSumThreads), device, stream);
}

}  // namespace jaxq::cuda::experts
