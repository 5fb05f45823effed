// A matrix's table of levels, rounded to T, in the two forms that kernels look codes up in. Both
// are empty if the decoder has no table.
#pragma once

#include "cuda/encoding.h"
#include "cuda/numeric.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda {

// A pair costs over five logic instructions, and no shared memory.
template <class Decoder, class T>
class LevelsInRegisters {
 public:
  LevelsInRegisters() = default;
  __device__ explicit LevelsInRegisters(const float* table) {
    if constexpr (Decoder::kHasTable) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(table) + i);
        const auto first = bit_cast<uint32_t>(narrow<T>({four.x, four.y}));
        const auto second = bit_cast<uint32_t>(narrow<T>({four.z, four.w}));
        low_.words[i] = permute(first, second, 0x6420);
        high_.words[i] = permute(first, second, 0x7531);
      }
    }
  }

  __device__ uint32_t pair(uint32_t word, int pair) const {
    return Decoder::look_up_pair(word, pair, low_, high_);
  }

 private:
  ByteTable low_, high_;
};

// The two levels of each of the 256 bytes, with a copy in every lane's bank. A pair costs one
// multiply-add and one load.
class LevelsInShared {
 public:
  __device__ explicit LevelsInShared(uint32_t address) : own_(address + threadIdx.x % 32 * 4) {}

  // Shared out among `warps` warps, which must then meet at a barrier.
  template <class T>
  __device__ static void build(uint32_t address, const float* table, int warp, int warps) {
    const int lane = threadIdx.x % 32;
    const auto level = bit_cast<uint32_t>(narrow<T>({table[lane % kTableLevels], 0}));
#pragma unroll 2
    for (int first = 4 * warp; first < 256; first += 4 * warps) {
      const int byte = first + lane / 8;
      const uint32_t pair =
          __shfl_sync(~0u, level, byte % kTableLevels) | __shfl_sync(~0u, level, byte >> 4) << 16;
      ptx::store_vector(address + kEntryBytes * first + 16 * lane, {pair, pair, pair, pair});
    }
  }

  __device__ uint32_t pair(uint32_t word, int pair) const {
    return ptx::load_word(__dp4a(word, kEntryBytes << 8 * pair, own_));
  }

 private:
  static constexpr uint32_t kEntryBytes = kSharedLevelsBytes / 256;

  uint32_t own_;
};

}  // namespace jaxq::cuda
