// Joins each row's products with the gate's and the up matrix.
#pragma once

#include "cuda/experts/vectors.cuh"
#include "cuda/gates.cuh"

namespace jaxq::cuda::experts {

constexpr int kGateThreads = 256;

struct Join {
  Gating gating;
  // The first and the second half of a vector's inputs. Interleaved, each has both sides.
  const void *firsts, *seconds;
  void* hidden;  // [rows, inner]
  int rows, inner;
  int pitch;  // Of the inputs' rows, in elements.
};

// Leaves the results in `a`.
__device__ __forceinline__ void apply(const Gating& gating, float (&a)[kVector],
                                      const float (&b)[kVector]) {
  const float limit = gating.limit;
  if (!(limit > 0)) return apply_gate(gating.gate, a, b);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    // Unlike fminf, a comparison keeps a NaN.
    const float clamped = b[i] > limit ? limit : b[i] < -limit ? -limit : b[i];
    a[i] = times_sigmoid(a[i] > limit ? limit : a[i], gating.slope) * (clamped + 1);
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kGateThreads) gate_kernel(JAXQ_GRID_CONSTANT const Join join) {
  ptx::let_next_kernel_start();
  // Backwards: the L2 cache still has the last products, and the next matmul starts at the front.
  const int64_t block = gridDim.x - 1 - blockIdx.x;
  const Position at(block * kGateThreads + threadIdx.x, join.inner);
  ptx::wait_for_previous_kernel();
  if (at.row >= join.rows) return;

  const bool interleaved = join.gating.interleaved;
  const int64_t index = at.row * join.pitch + (at.column << interleaved);
  const EightFloats firsts(join.firsts, kDType, index), seconds(join.seconds, kDType, index);
  float halves[2][kVector], a[kVector], b[kVector];
  firsts.unpack(halves[0], kDType), seconds.unpack(halves[1], kDType);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    a[i] = interleaved ? halves[i / 4][i % 4 * 2] : halves[0][i];
    b[i] = interleaved ? halves[i / 4][i % 4 * 2 + 1] : halves[1][i];
  }
  apply(join.gating, a, b);
  store_vector(join.hidden, kDType, at.row * join.inner + at.column, a);
}

inline cudaError_t launch_gate(const Layer& layer, const Device& device, cudaStream_t stream) {
  const DType dtype = layer.dtype();
  const Matmul& first = layer.ups[0];
  const int64_t offset = layer.gating.interleaved ? kVector : layer.inner();
  const Join join{layer.gating,
                  first.out,
                  layer.up_count == 2 ? layer.ups[1].out
                                      : static_cast<char*>(first.out) + offset * size_of(dtype),
                  const_cast<void*>(layer.down.x),
                  layer.routing.rows(),
                  layer.inner(),
                  first.weights.n};
  const auto kernel = dtype == DType::kBF16  ? gate_kernel<DType::kBF16>
                      : dtype == DType::kF16 ? gate_kernel<DType::kF16>
                                             : gate_kernel<DType::kF32>;
  return launch(kernel, join, shape_for(join.rows, join.inner, kGateThreads), device, stream);
}

}  // namespace jaxq::cuda::experts
