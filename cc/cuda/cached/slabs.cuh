// A team's ring of slabs, which it copies from the cache well before it needs them.
#pragma once

#include "cuda/cached/head.cuh"
#include "cuda/swizzle.h"

namespace jaxq::cuda::cached {

// How a launch divides a call. None of it changes the order of the sums.
struct Geometry {
  int log_splits;  // The blocks that share a tile's parts.
  int depth;       // Slots in a ring: 1, 2 or, for bytes, 3. More copies only queue up.
  int slot_bytes;
  ptx::Reuse reuse;
};

template <class Element, int kDim, int kTileRows>
class Slabs {
  JAXQ_INLINE static constexpr Layout layout() { return {kDim, Element::kBytes, kTileRows}; }
  using Rows = Swizzle<layout().pitch()>;
  static constexpr int kKeys = layout().slab_keys(), kThreads = 32 * layout().team_warps();
  static constexpr int kVectors = kDim * Element::kBytes / 16, kKeysAtOnce = kThreads / kVectors;

 public:
  static constexpr int kRoundKeys = kKeys * layout().teams();

  __device__ Slabs(const Head& head, const Geometry& geometry, uint32_t shared, int end)
      : head_(head), geometry_(geometry), shared_(shared), end_(end) {}

  __device__ static int team() { return threadIdx.x / kThreads; }

  // Of this team's slab, in the round that begins at `round`.
  __device__ static int position(int round) { return round + team() * kKeys; }

  __device__ int offset(int team, int slot) const {
    return layout().rings() + (slot * layout().teams() + team) * geometry_.slot_bytes;
  }

  // Starts to copy a slab, if there is one. What lies past the end is not read, and becomes 0.
  __device__ void request(int round, int slot) const {
    const Problem& problem = head_.problem;
    const int thread = threadIdx.x % kThreads, key = thread / kVectors,
              byte = thread % kVectors * 16;
    const int count = end_ - position(round);
    const int64_t first = head_.slot(position(round));
    const uint32_t slab = shared_ + offset(team(), slot);
    uint32_t own = slab + Rows::offset(key, byte);
    ptx::keep(own);
    auto for_key_and_value = [&](int keys_on, int vector_bytes, auto copy) {
      const uint32_t target = Rows::move(own, keys_on, 0);
      const int64_t source = (first + key) * vector_bytes + byte;
      copy(target, problem.keys + source + keys_on * vector_bytes);
      copy(target + layout().values(), problem.values + source + keys_on * vector_bytes);
    };
    if (count >= kKeys && problem.head_dim == kDim) {  // Here all the offsets are constants.
#pragma unroll
      for (int i = 0; i < kKeys; i += kKeysAtOnce) {
        for_key_and_value(i, kDim * Element::kBytes, [&](uint32_t target, const char* source) {
          ptx::copy_advised_async(target, source, geometry_.reuse);
        });
      }
    } else if (count > 0) {
      const int bytes = problem.head_dim * Element::kBytes;
#pragma unroll 2
      for (int i = 0; i < kKeys; i += kKeysAtOnce) {
        for_key_and_value(i, bytes, [&](uint32_t target, const char* source) {
          ptx::copy_async(target, source, key + i < count && byte < bytes);
        });
      }
    }
    if (Element::kScaled && count > 0 && thread < 2 * kKeys) {
      const float* scales = thread < kKeys ? problem.key_scales : problem.value_scales;
      ptx::copy_word_async(slab + layout().key_scales() + 4 * thread,
                           scales + first + thread % kKeys, thread % kKeys < count);
    }
    ptx::commit_copies();
  }

  __device__ void wait_for_oldest() const {
    if (Element::kBytes == 1 && geometry_.depth == 3) {
      ptx::wait_copies<2>();
    } else {
      geometry_.depth == 1 ? ptx::wait_copies<0>() : ptx::wait_copies<1>();
    }
    sync_team();
  }

  __device__ static void sync_team() { kThreads == 32 ? __syncwarp() : __syncthreads(); }

 private:
  const Head& head_;
  const Geometry& geometry_;
  const uint32_t shared_;
  const int end_;
};

}  // namespace jaxq::cuda::cached
