// What both attention kernels do with a warp's 16 queries: all but the products.
//
// As in any mma result, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of each 8.
#pragma once

#include "cuda/attention/schedule.cuh"
#include "cuda/ptx/math.cuh"

namespace jaxq::cuda::attention {

using Scores = int[kTileKeys / 8][4];

// Value is the type of P and V: e4m3 or half.
template <int kHeadDim, class Value>
class Softmax {
 public:
  static constexpr TileLayout kTile{kHeadDim, std::is_same_v<Value, half> ? 2 : 1};
  static constexpr int kQuerySteps = kHeadDim / 32, kValueSteps = 4 * kTile.value_bytes;
  using Queries = uint32_t[kQuerySteps][4];
  using Weights = uint32_t[kValueSteps][4];
  using Sums = float[kHeadDim / 8][4];

  // Quantizes the queries, with a scale each, into A fragments. meanwhile() runs as they load.
  template <class Meanwhile>
  __device__ Softmax(const QueryBlock& block, Queries& fragments, Meanwhile meanwhile) {
    const Problem& p = block.sequence.problem;
    uint2 raw[2][2 * kQuerySteps] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = block.query() + 8 * row;
      if (unsigned(query) >= block.sequence.queries) continue;
      const auto* source = reinterpret_cast<const uint2*>(p.q + block.offset(query));
#pragma unroll
      for (int i = 0; i < 2 * kQuerySteps; ++i)
        raw[row][i] = __ldg(source + threadIdx.x % 4 + 4 * i);
    }
    meanwhile();

    float values[2][kHeadDim / 4];
    auto unpack = [&](auto type) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) {
        values[i % 2][i / 2] = element<decltype(type)>(raw[i % 2][i / 8], i / 2 % 4);
      }
    };
    p.dtype == DType::kF16 ? unpack(half{}) : unpack(bf16{});
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; i += 4) mix(values[row] + i);
      float peak = 0;
#pragma unroll
      for (float value : values[row]) peak = raise_peak(peak, value);
      peak = __uint_as_float(max_over_lanes(__float_as_uint(peak), 4));
      const ActivationScale scale(Activations::kInt8, peak);
      factor_[row] = scale.scale * (fabsf(p.scale) * kLog2E * kMixLoss);
      // The codes take the sign, so that the largest sum is the largest score.
#pragma unroll
      for (int i = 0; i < 2 * kQuerySteps; ++i) {
        fragments[i / 2][i % 2 * 2 + row] =
            int8_quad(values[row] + 4 * i, copysignf(scale.multiplier, p.scale));
      }
    }
  }

  // Turns a tile's scores into P, as A fragments, and gives the factors that bring earlier sums to
  // P's scale. That follows the tile's own largest score, since beside the largest of all, a long
  // tail of small weights would round to zero.
  //
  // `key_scale` is this lane's. If kMasked, a row sees only the tile's first `seen[row]` keys.
  template <bool kMasked>
  __device__ void weigh(Weights& weights, float (&rescale)[2], const Scores& scores,
                        float key_scale, const int (&seen)[2]) {
    auto hidden = [&](int j, int i) {
      return kMasked && 8 * j + i % 2 >= seen[i / 2] - int(threadIdx.x % 4 * 2);
    };
    float factor[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int top = INT_MIN;
#pragma unroll
      for (int j = 0; j < kTileKeys / 8; ++j) {
        auto score = [&](int i) { return hidden(j, i) ? INT_MIN : scores[j][i]; };
        top = __vimax3_s32(top, score(2 * row), score(2 * row + 1));
      }
      factor[row] = factor_[row] * key_scale;
      if (factor[row] > kLargestFactor) factor[row] = kLargestFactor;
      // Rounded down, so that no weight overflows however large the scores are.
      float offset = hidden(0, 2 * row) ? INFINITY : __fmaf_rd(-float(top), factor[row], kHeadroom);
      offset = fminf(offset, __shfl_xor_sync(~0u, offset, 1));
      offset = fminf(offset, __shfl_xor_sync(~0u, offset, 2));
      least_offset_[row] = fminf(least_offset_[row], offset);
      offset = fminf(offset, least_offset_[row] + kMostOctavesDown);
      rescale[row] = ptx::exp2(offset - offset_[row]);
      offset_[row] = offset;
    }

    auto weight = [&](int j, int i) {
      const float exponent = fmaf(float(scores[j][i]), factor[i / 2], offset_[i / 2]);
      return ptx::exp2(hidden(j, i) ? -INFINITY : exponent);
    };
#pragma unroll
    for (int index = 0; index < 4 * kValueSteps; ++index) {
      const int j = index / 2 * (2 / kTile.value_bytes), i = index % 2 * 2;
      const float first = weight(j, i), second = weight(j, i + 1);
      if constexpr (std::is_same_v<Value, half>) {
        weights[index / 4][index % 4] = half_pair(first, second);
      } else {
        const float third = weight(j + 1, i), fourth = weight(j + 1, i + 1);
        weights[index / 4][index % 4] = e4m3_quad(first, second, third, fourth);
      }
    }
  }

  // Summed as they were rounded, the weights make 1. A lane's fit in float16.
  __device__ void add_weights(const Weights& weights, const float (&rescale)[2]) {
    constexpr int kPairs = kTileKeys / 8, kPerWord = 2 / kTile.value_bytes;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      half2 pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int index = i / kPerWord * 2 + row;
        const uint32_t word = weights[index / 4][index % 4];
        if constexpr (kPerWord == 1) {
          pairs[i] = bit_cast<half2>(word);
        } else {
          pairs[i] = bit_cast<half2>(ptx::widen_e4m3(word, i % 2));
        }
      }
#pragma unroll
      for (int apart = 1; apart < kPairs; apart *= 2) {
#pragma unroll
        for (int i = 0; i < kPairs; i += 2 * apart) pairs[i] = __hadd2(pairs[i], pairs[i + apart]);
      }
      total_[row] = fmaf(total_[row], rescale[row], __low2float(pairs[0]) + __high2float(pairs[0]));
    }
  }

  // Calls body(tile, weigh) for each tile that `queries`, a range that holds this warp's, attend
  // to. weigh(weights, rescale, scores, key_scale) is the above with that tile's mask.
  template <class Body>
  __device__ void for_each_tile(const QueryBlock& block, Range queries, Body body) {
    const Sequence& sequence = block.sequence;
    const int tiles = sequence.tiles(queries), whole = sequence.seen_by(queries.first) / kTileKeys;
    int tile = 0;
#pragma unroll 1
    for (; tile < min(whole, tiles); ++tile) {
      body(tile, [&](auto&... arguments) { weigh<false>(arguments..., {}); });
    }
#pragma unroll 1
    for (; tile < tiles; ++tile) {
      auto seen = [&](int query) { return sequence.seen_by(query) - tile * kTileKeys; };
      body(tile, [&](auto&... arguments) {
        weigh<true>(arguments..., {seen(block.query()), seen(block.query() + 8)});
      });
    }
  }

  __device__ void write(const QueryBlock& block, const Sums& sums) const {
    const Sequence& sequence = block.sequence;
    const Problem& p = sequence.problem;
    constexpr int kRuns = kHeadDim / 32;  // Of eight channels.
    float4 scales[kRuns][2] = {};
    if (sequence.keys > 0) {
      const auto* source = reinterpret_cast<const float4*>(sequence.value_scales());
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
        scales[i / 2][i % 2] = source[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = total_[row] + __shfl_xor_sync(~0u, total_[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const int query = block.query() + 8 * row;
      if (unsigned(query) >= p.queries) continue;
      const bool empty = query >= sequence.queries || total < kLeastTotal;
      const float inverse = __frcp_rn(total);
      auto* out = reinterpret_cast<uint4*>(p.out + block.offset(query)) + threadIdx.x % 4;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        // Rounding must not carry a result past the largest value.
        auto result = [&](int i) {
          const float code = sums[4 * run + i / 2][2 * row + i % 2] * inverse;
          return ptx::clamp_magnitude(code, largest_code(Activations::kFp8)) *
                 reinterpret_cast<const float*>(scales[run])[i];
        };
        auto pair = [&](int i) { return narrow_pair({result(i), result(i + 1)}, p.dtype); };
        out[4 * run] = empty ? uint4{} : uint4{pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }

 private:
  static constexpr float kLog2E = 1.44269504f;
  static constexpr float kHeadroom = 8.80735492f;  // log2(448): P spans the range of e4m3.
  static constexpr float kLargestFactor = 0x1p100f, kLeastTotal = 0x1p-100f;
  static constexpr float kMostOctavesDown = 40;  // From the largest weight to P's scale.

  float factor_[2];
  // kHeadroom less the score, in base 2, that the sums are scaled to; and less the largest so far.
  float offset_[2] = {INFINITY, INFINITY}, least_offset_[2] = {INFINITY, INFINITY};
  float total_[2] = {};  // Of this lane's weights.
};

// Each tile's products start from zero and are added here, since the tensor cores sum those of fp8
// with too few bits, and truncate any sum.
__device__ __forceinline__ void accumulate(float (&sums)[4], const float (&rescale)[2],
                                           const float (&products)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], rescale[i / 2], products[i]);
}

}  // namespace jaxq::cuda::attention
