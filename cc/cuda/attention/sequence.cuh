// One head of one sequence: its lengths, and where its rows are.
#pragma once

#include "cuda/attention/problem.h"
#include "cuda/inputs.cuh"
#include "cuda/ptx/math.cuh"

namespace jaxq::cuda::attention {

struct Range {
  int first, count;
};

struct Sequence {
  const Problem& problem;
  int batch, kv_head;
  int queries, keys;  // That count. No causal query sees a key past the last query.

  __device__ Sequence(const Problem& p, int in_batch, int head)
      : problem(p), batch(in_batch), kv_head(head) {
    auto length = [&](const int32_t* lengths, int limit) {
      return lengths ? min(max(lengths[batch], 0), limit) : limit;
    };
    queries = length(p.query_lengths, p.queries);
    keys = min(length(p.key_lengths, p.keys), p.causal ? queries : p.keys);
  }

  // How many keys a query attends to.
  __device__ int seen_by(int query) const { return problem.causal ? min(query + 1, keys) : keys; }

  // How many tiles any of these queries attend to.
  __device__ int tiles(Range range) const {
    const int last = range.first + range.count - 1;
    return last >= 0 && range.first < queries ? ceil_div(seen_by(last), kTileKeys) : 0;
  }

  __device__ char* workspace() const {
    return problem.workspace + (batch * problem.kv_heads + kv_head) * problem.plan.head_bytes();
  }

  __device__ float* value_scales() const {
    return reinterpret_cast<float*>(workspace() + problem.plan.value_scales());
  }

  // Consecutive channels of a row of k or v, as raw bits. Padding reads as zeros.
  template <class Bits>
  __device__ Bits load(const uint16_t* array, int key, int channel) const {
    const int64_t row = (int64_t{batch} * problem.keys + key) * problem.kv_heads + kv_head;
    const uint16_t* source = array + row * problem.plan.tile.head_dim + channel;
    return key < keys ? __ldg(reinterpret_cast<const Bits*>(source)) : Bits{};
  }
};

// Element i of some floats of the 16-bit type T.
template <class T, class Bits>
__device__ __forceinline__ float element(const Bits& bits, int i) {
  const uint32_t word = reinterpret_cast<const uint32_t*>(&bits)[i / 2];
  if constexpr (std::is_same_v<T, half>)
    return i % 2 ? unpack_halves(word).y : unpack_halves(word).x;
  return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
}

// The larger of a peak and a value's magnitude. NaN wins.
__device__ __forceinline__ float raise_peak(float peak, float value) {
  return ptx::max_or_nan(peak, fabsf(value));
}

// Spreads a large channel over its run of four, by a Hadamard matrix, so that it coarsens the int8
// grid less. No result overflows, and the product of two mixed runs is kMixLoss times too small.
constexpr float kMixLoss = 4;
__device__ __forceinline__ void mix(float* run) {
  const float a = run[0] / 4, b = run[1] / 4, c = run[2] / 4, d = run[3] / 4;
  run[0] = (a + b) + (c + d), run[1] = (a - b) + (c - d);
  run[2] = (a + b) - (c + d), run[3] = (a - b) - (c - d);
}

// Rounds four values times `multiplier`. Adding 1.5 * 2^23 leaves an integer in the low bits.
__device__ __forceinline__ uint32_t int8_quad(const float* values, float multiplier) {
  auto code = [&](int i) { return __float_as_uint(__fmul_rn(values[i], multiplier) + 0x1.8p23f); };
  return permute(permute(code(0), code(1), 0x40), permute(code(2), code(3), 0x40), 0x5410);
}

__device__ __forceinline__ uint32_t e4m3_quad(float a, float b, float c, float d) {
  auto pair = [](float x, float y) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x, y}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(a, b) | pair(c, d) << 16;
}

__device__ __forceinline__ uint32_t half_pair(float a, float b) {
  return bit_cast<uint32_t>(__floats2half2_rn(a, b));
}

// The row of a tile's values that holds a channel. It gives each lane runs of eight results.
__device__ __forceinline__ int value_row(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

}  // namespace jaxq::cuda::attention
