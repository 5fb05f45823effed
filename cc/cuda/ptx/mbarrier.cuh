// Barriers in shared memory that count arrivals and bytes. Kernels use them from sm_90 on.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::ptx {

__device__ __forceinline__ void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows new barriers to the copy engine and, after a cluster barrier, to the other blocks.
__device__ __forceinline__ void publish_barriers() {
  if constexpr (kHasClusters) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// sm_90: `barrier` may be in any block of the cluster.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// sm_90: arrives, and keeps the phase open until `bytes` more have been counted.
__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier copy_async calls have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of a phase. On a new barrier, parity 1 passes at once.
//
// A try puts the warp to sleep until the phase ends or a time limit passes. Hopper's own limit
// serves. For other cards it is set, in nanoseconds, so that a waiting warp does not spin.
__device__ __forceinline__ void wait_barrier(uint32_t barrier, uint32_t parity) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define JAXQ_TIME_LIMIT ""
#else
#define JAXQ_TIME_LIMIT ", 1000000"
#endif
  asm volatile(
      "{.reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1" JAXQ_TIME_LIMIT
      ";\n"
      "@!done bra retry;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#undef JAXQ_TIME_LIMIT
}

}  // namespace jaxq::cuda::ptx
