#include <map>
#include <mutex>

#include "cuda/launch.h"

namespace jaxq::cuda {
namespace {

// Its bound on threads tells the host whether the loaded code is that for sm_90a.
constexpr int kWgmmaMark = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(kWgmmaMark)
#endif
    __global__ void probe() {
}

cudaError_t query(int ordinal, Device& device) {
  // The code that the driver picks may be for an older architecture than the card's.
  cudaFuncAttributes attributes;
  if (auto error = cudaFuncGetAttributes(&attributes, probe)) return error;
  // From sm_90 on, all cards share one source, and the planner wants to know which this is.
  device.architecture =
      attributes.ptxVersion < 90 ? attributes.ptxVersion : attributes.binaryVersion;
  device.has_wgmma = attributes.maxThreadsPerBlock == kWgmmaMark;
  if (auto error = cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount,
                                          ordinal)) {
    return error;
  }
  return cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                ordinal);
}

}  // namespace

cudaError_t current_device(Device& device) {
  static std::mutex mutex;
  static std::map<int, Device> known;
  int ordinal;
  if (auto error = cudaGetDevice(&ordinal)) return error;
  const std::lock_guard lock(mutex);
  if (auto found = known.find(ordinal); found != known.end()) {
    device = found->second;
    return cudaSuccess;
  }
  if (auto error = query(ordinal, device)) return error;
  known[ordinal] = device;
  return cudaSuccess;
}

}  // namespace jaxq::cuda
