// What the kernels share in which a thread makes one vector of a matrix.
#pragma once

#include "cuda/experts/problem.h"
#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace jaxq::cuda::experts {

// `index` counts elements, and is a multiple of kVector.
__device__ __forceinline__ void store_vector(void* array, DType dtype, int64_t index,
                                             const float (&v)[kVector]) {
  if (dtype == DType::kF32) {
    store_floats(array, dtype, index, {v[0], v[1], v[2], v[3]});
    store_floats(array, dtype, index + 4, {v[4], v[5], v[6], v[7]});
  } else {
    static_cast<uint4*>(array)[index >> 3] = {
        narrow_pair({v[0], v[1]}, dtype), narrow_pair({v[2], v[3]}, dtype),
        narrow_pair({v[4], v[5]}, dtype), narrow_pair({v[6], v[7]}, dtype)};
  }
}

// Where a vector starts.
struct Position {
  int64_t row;
  int column;

  // Of a matrix's vector number `index`.
  __device__ Position(int64_t index, int width) {
    const uint32_t vectors = width / kVector;
    // Dividing in 64 bits takes as long as the rest of a small kernel.
    row = index >> 32 ? index / vectors : uint32_t(index) / vectors;
    column = int(index - row * vectors) * kVector;
  }
};

// A thread for each vector, in a kernel that waits for the one before.
inline LaunchShape shape_for(int64_t rows, int width, int threads) {
  LaunchShape shape{dim3(ceil_div(rows * (width / kVector), int64_t{threads})), threads};
  shape.starts_early = true;
  return shape;
}

}  // namespace jaxq::cuda::experts
