// One warp's attention: 16 rows of queries meet slabs of keys, with an online softmax.
#pragma once

#include "cuda/cached/head.cuh"
#include "cuda/cached/records.cuh"
#include "cuda/swizzle.h"

namespace jaxq::cuda::cached {

// Lane 4g + t holds rows g and g + 8. Of a tile of logits it has keys 2t and 2t + 1.
template <class Element, int kDim, int kTileRows>
class WarpAttention {
  using T = typename Element::T;
  JAXQ_INLINE static constexpr Layout layout() { return {kDim, Element::kBytes, kTileRows}; }
  using Rows = Swizzle<layout().pitch()>;
  static constexpr int kKeys = layout().slab_keys(), kKeyTiles = kKeys / 8;
  // An ldmatrix takes a line of 32 bytes from each of 16 keys.
  static constexpr int kLineChunks = 2 / Element::kBytes, kLines = kDim / 16 / kLineChunks;
  using Logits = float[kKeyTiles][4];

 public:
  // `shared` is the address of the queries.
  __device__ WarpAttention(const Head& head, int first_row, uint32_t shared)
      : problem_(head.problem),
        row_(threadIdx.x / 32 % layout().team_warps() * kWarpRows),
        queries_(shared + (row_ + lane() % 16) * layout().query_pitch() + lane() / 16 * 16) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range seen = head.seen_by(first_row + row_ + 8 * half + lane() / 4);
      first_seen_[half] = seen.begin, count_seen_[half] = seen.size();
    }
    start_part();
  }

  __device__ void start_part() {
    peaks_[0] = peaks_[1] = -FLT_MAX;
    totals_[0] = totals_[1] = 0;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i / 8][i / 4 % 2][i % 4] = 0;
  }

  // The slab at shared address `slab` begins with the key at `position`.
  __device__ void attend(uint32_t slab, int position) {
    const uint32_t keys = slab + Rows::offset(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16);
    const int own_key = lane() % 4 * 2;
    Logits logits = {};
    multiply_keys(logits, keys);
    if constexpr (Element::kScaled) scale(logits, slab + layout().key_scales() + 4 * own_key);
    cap_and_mask(logits, position + own_key);
    exponentiate(logits);
    if constexpr (Element::kScaled) scale(logits, slab + layout().value_scales() + 4 * own_key);
    multiply_values(logits, keys + layout().values());
  }

  // Writes this warp's share of the records of the tile's first `rows`.
  __device__ void write_records(char* records, int rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half];
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const int row = 8 * half + lane() / 4, t = lane() % 4;
      if (row_ + row >= rows) continue;
      auto* record = reinterpret_cast<float*>(records + (row_ + row) * layout().record_bytes());
      if (t == 0) *reinterpret_cast<float2*>(record + kDim) = {peaks_[half], total};
#pragma unroll
      for (int chunk = 0; chunk < kDim / 16; ++chunk) {
        const float *first = sums_[chunk][0] + 2 * half, *second = sums_[chunk][1] + 2 * half;
        if constexpr (Element::kBytes == 1) {
          reinterpret_cast<float4*>(record)[4 * chunk + t] = {first[0], second[0], first[1],
                                                              second[1]};
        } else {
          reinterpret_cast<float2*>(record)[8 * chunk + t] = {first[0], first[1]};
          reinterpret_cast<float2*>(record)[8 * chunk + 4 + t] = {second[0], second[1]};
        }
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ void multiply_keys(Logits& logits, uint32_t keys) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      uint32_t queries[kLineChunks][4];
#pragma unroll
      for (int chunk = 0; chunk < kLineChunks; ++chunk) {
        ptx::load_matrices(queries[chunk], queries_ + 32 * (line * kLineChunks + chunk));
      }
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile += 2) {
        uint32_t words[4];
        ptx::load_matrices(words, Rows::move(keys, 8 * tile, 32 * line));
#pragma unroll
        for (int i = 0; i < 2 * kLineChunks; ++i) {
          const int chunk = i / 2, run = i % 2;
          ptx::mma<T>(logits[tile + run], queries[chunk], Element::pair(words, run, chunk, 0),
                      Element::pair(words, run, chunk, 1));
        }
      }
    }
  }

  __device__ static void scale(Logits& logits, uint32_t scales) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const auto pair = bit_cast<float2>(ptx::load_words(scales + 32 * tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) logits[tile][i] *= i % 2 ? pair.y : pair.x;
    }
  }

  // Leaves the logits in base 2.
  __device__ void cap_and_mask(Logits& logits, int position) const {
    auto each = [&](auto change) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) change(logits[i / 4][i % 4], i / 4, i % 4);
    };
    float factor = problem_.scale * kLog2E;
    if (problem_.softcap != 0) {
      // The hardware's tanh is too coarse for a result that the cap then magnifies.
      const float inner = __fdividef(2 * factor, problem_.softcap);
      each(
          [&](float& logit, int, int) { logit = 1 - __fdividef(2, ptx::exp2(logit * inner) + 1); });
      factor = problem_.softcap * kLog2E;
    }
    each([&](float& logit, int tile, int i) {
      const unsigned offset = position + 8 * tile + i % 2 - first_seen_[i / 2];
      logit = offset < count_seen_[i / 2] ? logit * factor : -INFINITY;
    });
  }

  __device__ void exponentiate(Logits& logits) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = peaks_[half];
#pragma unroll
      for (auto& tile : logits) peak = fmaxf(peak, fmaxf(tile[2 * half], tile[2 * half + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      shrink[half] = ptx::exp2(peaks_[half] - peak);
      peaks_[half] = peak;

      float total = 0;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        float& logit = logits[i / 2][2 * half + i % 2];
        total += logit = ptx::exp2(logit - peak);
      }
      totals_[half] = fmaf(totals_[half], shrink[half], total);
    }
    // After the first few slabs, the peaks seldom rise.
    if (__all_sync(~0u, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i / 8][i / 4 % 2][i % 4] *= shrink[i / 2 % 2];
  }

  __device__ void multiply_values(const Logits& weights, uint32_t values) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; tile += 2) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = weights[tile + i / 2] + i % 2 * 2;
        constexpr float kScale = Element::kProbabilityScale;
        a[i] = bit_cast<uint32_t>(narrow<T>({pair[0] * kScale, pair[1] * kScale}));
      }
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        uint32_t words[4];
        ptx::load_transposed(words, Rows::move(values, 8 * tile, 32 * line));
#pragma unroll
        for (int i = 0; i < 2 * kLineChunks; ++i) {
          const int chunk = i / 2, r = i % 2;
          ptx::mma<T>(sums_[line * kLineChunks + chunk][r], a, Element::pair(words, 0, chunk, r),
                      Element::pair(words, 1, chunk, r));
        }
      }
    }
  }

  const Problem& problem_;
  const int row_;  // This warp's first, in the tile.
  const uint32_t queries_;
  int first_seen_[2];
  unsigned count_seen_[2];
  float peaks_[2];
  float totals_[2];  // Over this lane's keys.
  float sums_[kDim / 16][2][4];
};

}  // namespace jaxq::cuda::cached
