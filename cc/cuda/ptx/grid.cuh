// Cooperation within a warp, a block and a cluster.
#pragma once

#include <cstdint>

// Lets a kernel refer to its parameters in place. Before sm_70 the compiler must see that itself.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define JAXQ_GRID_CONSTANT
#else
#define JAXQ_GRID_CONSTANT __grid_constant__
#endif

namespace jaxq::cuda {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Clusters, the bulk copy engine, and barriers that count bytes.
constexpr bool kHasClusters = kArchitecture >= 90;

namespace ptx {

// Tells the compiler that a value is the same in all lanes, and stops it from computing it again.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

// Keeps a value in a register. The compiler would otherwise compute it again wherever it is used.
template <class T>
__device__ __forceinline__ void keep(T& value) {
  value = __shfl_sync(~0u, value, threadIdx.x % 32);
}

template <class T>
__device__ __forceinline__ void keep(const T*& pointer) {
  uint64_t bits = reinterpret_cast<uint64_t>(pointer);
  keep(bits);
  pointer = reinterpret_cast<const T*>(bits);
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected = threadIdx.x % 32 == 0;
  if constexpr (kHasClusters) {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
  }
  return elected;
}

// As __syncthreads, but the warps may come to it from different places in the code.
__device__ __forceinline__ void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A barrier for some of a block's warps. __syncthreads has id 0.
__device__ __forceinline__ void sync_warps(int id, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(32 * warps) : "memory");
}

__device__ __forceinline__ void arrive_warps(int id, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(32 * warps) : "memory");
}

// An atomic addition in global memory, after which this thread sees what earlier adders wrote
// before.
__device__ __forceinline__ uint32_t add_in_order(uint32_t* counter, uint32_t addend) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(addend)
               : "memory");
  return before;
}

// Whoever loads the value, in order, then sees what was written before it was stored.
__device__ __forceinline__ void store_in_order(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t load_in_order(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// sm_90: lets the next kernel start early, if its launch allows that.
__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (kHasClusters) asm volatile("griddepcontrol.launch_dependents;");
}

// For a kernel that started early: waits until the one before has ended and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kHasClusters) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// sm_90. Orders no memory: with cluster_wait, it shows that the other blocks have come this far.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// sm_90: the same place in the shared memory of block `rank` of the cluster.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// sm_90: stores to a block of the cluster, and counts the bytes on a barrier there.
__device__ __forceinline__ void send(uint32_t target, uint2 words, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               :
               : "r"(target), "r"(words.x), "r"(words.y), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void send(uint32_t target, uint4 words, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
      : "memory");
}

}  // namespace ptx
}  // namespace jaxq::cuda
