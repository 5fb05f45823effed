// What the kernels' launchers share.
#pragma once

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
  const cudaLaunchConfig_t config{
      shape.grid, dim3(shape.threads),    size_t(shape.shared_bytes), stream,
      &cluster,   shape.cluster ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, params);
}

}  // namespace jaxq::cuda
