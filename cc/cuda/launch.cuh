// What the kernels' launchers share.
#pragma once

#include <algorithm>

#include "cuda/launch.h"

namespace jaxq::cuda {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;  // Blocks along x, or 0 for a launch without clusters.
};

template <class Params>
cudaError_t launch(void (*kernel)(Params), const Params& params, const LaunchShape& shape,
                   const Device& device, cudaStream_t stream) {
  // Always the device's limit, so that threads launching one kernel cannot undo each other's.
  if (shape.shared_bytes > 48 * 1024) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel, limit, device.shared_bytes)) return error;
  }
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes),
                                  stream,     &cluster,            shape.cluster ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, params);
}

// Calls launch_part(matmul) for parts of the stack that each fit a grid's y dimension.
template <class LaunchPart>
cudaError_t for_each_part(const Matmul& whole, LaunchPart launch_part) {
  constexpr int64_t kMaxGridY = 65535;
  const Weights& w = whole.weights;
  const int64_t tile_words = format_info(w.format).tile_words;
  for (int64_t first = 0; first < w.stack; first += kMaxGridY) {
    auto skip = [first](auto*& array, int64_t bytes_per_matrix) {
      using Pointer = std::remove_reference_t<decltype(array)>;
      if (array) array = Pointer(uintptr_t(array) + first * bytes_per_matrix);
    };
    Matmul part = whole;
    part.weights.stack = std::min(kMaxGridY, w.stack - first);
    skip(part.weights.codes, 4 * tile_words * w.k_tiles * w.n_tiles);
    skip(part.weights.channel_scales, int64_t{4} * w.n);
    skip(part.weights.group_scales, int64_t{2} * kTileN * w.groups * w.n_tiles);
    skip(part.weights.zeros, int64_t{2} * kTileN * w.groups * w.n_tiles);
    skip(part.x, whole.m * w.k * size_of(whole.x_dtype));
    skip(part.bias, int64_t{w.n} * size_of(whole.bias_dtype));
    skip(part.out, whole.m * w.n * size_of(whole.out_dtype));
    if (auto error = launch_part(part)) return error;
  }
  return cudaSuccess;
}

}  // namespace jaxq::cuda
