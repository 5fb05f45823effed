// Shared-memory loads and asynchronous copies. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Worked out where it stands. If warps with different roles share one such value, ptxas moves it,
// and all the addresses that come from it, out of the uniform registers.
__device__ __forceinline__ uint32_t shared_address_anew(const void* pointer) {
  uint32_t address;
  asm volatile("{.reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide;}"
               : "=r"(address)
               : "l"(pointer));
  return address;
}

__device__ __forceinline__ uint32_t load_byte(uint32_t address) {
  uint32_t byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
  return byte;
}

__device__ __forceinline__ uint32_t load_short(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

__device__ __forceinline__ uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Without a branch.
__device__ __forceinline__ uint32_t load_word_if(bool condition, uint32_t address,
                                                 uint32_t otherwise) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.shared.b32 %0, [%2];}"
               : "+r"(otherwise)
               : "r"(int(condition)), "r"(address)
               : "memory");
  return otherwise;
}

__device__ __forceinline__ uint2 load_words(uint32_t address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ void load_vector(uint32_t* words, uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void store_vector(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane 8i + j gives the address of row j of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[2], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(matrices[0]), "=r"(matrices[1])
               : "r"(row)
               : "memory");
}

// As load_matrices, but each is transposed, as 8 by 8 elements of 16 bits.
__device__ __forceinline__ void load_transposed(uint32_t (&matrices)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void store_if(bool condition, void* target, uint32_t word) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(int(condition)),
      "l"(target), "r"(word));
}

__device__ __forceinline__ void store_if(bool condition, void* target, uint16_t bits) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"(int(condition)),
      "l"(target), "h"(bits));
}

__device__ __forceinline__ void prefetch_to_l1(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
}

__device__ __forceinline__ void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Loads 16 bytes that no kernel is writing or, if not `valid`, reads nothing and gives zeros.
__device__ __forceinline__ void load_global(uint32_t (&words)[4], const void* source, bool valid) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(source), "r"(int(valid)));
}

// Copies 16 bytes to shared memory or, if not `valid`, reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Likewise, through L1. That is much faster if source and target differ in their alignment to 128
// bytes, since copy_async then reads sectors twice.
__device__ __forceinline__ void copy_cached_async(uint32_t target, const void* source,
                                                  bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Likewise, for 4 bytes.
__device__ __forceinline__ void copy_word_async(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

// How long L2 should keep what a copy reads. The values are those that createpolicy makes on sm_90.
enum class Reuse : uint64_t { kNormal = 0x1000000000000000, kOnce = 0x12f0000000000000 };

// As copy_async, with advice that only Hopper gets. The target must come from keep() and constants:
// ptxas 13.0 emits an illegal instruction if it finds a uniform term to add to it.
__device__ __forceinline__ void copy_advised_async(uint32_t target, const void* source,
                                                   Reuse reuse) {
  if constexpr (kHasWgmma) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "l"(uint64_t(reuse))
                 : "memory");
  } else {
    copy_async(target, source);
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kGroupsInFlight>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsInFlight) : "memory");
}

__device__ __forceinline__ void wait_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// sm_90: the copy engine moves a multiple of 16 bytes, and counts them on `barrier`.
__device__ __forceinline__ void copy_bulk(uint32_t target, const void* source, uint32_t bytes,
                                          uint32_t barrier, Reuse reuse) {
  // sm_120 copies at full speed only if the target is known to be the block's own. Compilers that
  // are older than that card lack the form.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
#define JAXQ_TARGET "shared::cluster"
#else
#define JAXQ_TARGET "shared::cta"
#endif
  asm volatile("cp.async.bulk." JAXQ_TARGET
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier), "l"(uint64_t(reuse))
               : "memory");
#undef JAXQ_TARGET
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// sm_90: copies a box of a matrix, with zeros where it overhangs. If `peers` is above 1, the box
// and its count of bytes go to the same places in each of the cluster's first `peers` blocks.
__device__ __forceinline__ void copy_box(uint32_t target, const void* map, int column, int row,
                                         uint32_t barrier, int peers) {
#define JAXQ_COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (peers > 1) {
    asm volatile(JAXQ_COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
                 "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t((1 << peers) - 1))
                 : "memory");
  } else {
    asm volatile(JAXQ_COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(map), "r"(column),
                 "r"(row), "r"(barrier)
                 : "memory");
  }
#undef JAXQ_COPY_BOX
}

}  // namespace jaxq::cuda::ptx
