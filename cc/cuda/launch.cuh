// What the kernels' launchers share.
#pragma once

#include "cuda/launch.h"
#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;  // Blocks along x, or 0 for a launch without clusters.
  // Whether it may start while the kernel before still runs. That must be a pass of our own: one of
  // XLA's could still be writing the operands.
  bool starts_early = false;
};

template <class Params>
cudaError_t launch(void (*kernel)(Params), const Params& params, const LaunchShape& shape,
                   const Device& device, cudaStream_t stream) {
  // Always the device's limit, so that threads launching one kernel cannot undo each other's.
  if (shape.shared_bytes > 48 * 1024) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel, limit, device.shared_bytes)) return error;
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes), stream,
                            attributes};
  auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    return (attributes[config.numAttrs++] = {id}).val;
  };
  if (shape.cluster) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.starts_early && device.architecture >= 90) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  return cudaLaunchKernelEx(&config, kernel, params);
}

}  // namespace jaxq::cuda
