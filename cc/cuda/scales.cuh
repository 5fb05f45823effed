// How kernels apply the scales and zeros of groups: to the codes, or to the sums of a span.
#pragma once

#include "cuda/codes.cuh"

namespace jaxq::cuda {

// A channel's group scales are stored as large as their type allows, and its channel scale makes up
// for that. Used as they are, they would overflow float16 weights, and the sums of a large x. So a
// kernel that applies them in T multiplies them by this, and its epilogue undoes that.
template <class Decoder, class T>
constexpr float kHeadroom = Decoder::kScaleBytes == 1 ? 0x1p-8f
                            : std::is_same_v<T, half> ? kHalfHeadroom
                                                      : 0x1p-14f;

// The power of two that sums lack, if their fragments came from Codes and were scaled in T. GEMMs
// scale in the type of float activations, and in float32 with quantized ones.
template <class Decoder, class Encoder,
          class T = std::conditional_t<Encoder::kQuantized, float, typename Encoder::Element>>
__device__ __forceinline__ float missing_factor(const Weights& w) {
  constexpr float kOfCodes = 1.0f / Codes<Decoder, Encoder, Decoder::kTileK>::factor();
  return w.group_scales ? kOfCodes / kHeadroom<Decoder, T> : kOfCodes;
}

template <class Decoder>
__device__ __forceinline__ bool has_zeros(const Weights& w) {
  return Decoder::kHasZeros && w.zeros;
}

// A group's scale, at Weights::group_index. For kernels that read one at a time.
template <class Decoder>
__device__ __forceinline__ float group_scale(const Weights& w, int64_t index) {
  if constexpr (Decoder::kScaleBytes == 2) {
    return to_float(static_cast<const uint16_t*>(w.group_scales)[index], DType::kF16);
  }
  const uint32_t byte = static_cast<const uint8_t*>(w.group_scales)[index];
  if (w.scale_type == ScaleType::kE8m0) return __uint_as_float(byte << 23);
  return __uint_as_float(byte << 20) * 0x1p120f;
}

// Where this lane's two channels begin, in the scales or zeros of a tile.
template <class Decoder>
__device__ __forceinline__ int lane_scale_offset() {
  return threadIdx.x % 32 / 4 * 2 * Decoder::kScaleBytes;
}

// Two float16 scales that come to 1, with their headroom.
template <class Decoder, class T>
__device__ __forceinline__ uint32_t neutral_scales() {
  constexpr float kScale = 1 / kHeadroom<Decoder, T>;
  return bit_cast<uint32_t>(narrow<half>({kScale, kScale}));
}

// The float16 scales of this lane's two channels, from shared memory, with their headroom.
template <class Decoder, class T, bool kMayLackScales>
__device__ __forceinline__ float2 load_scales(const Weights& w, uint32_t address) {
  const float2 scales = unpack_halves(
      kMayLackScales ? ptx::load_word_if(w.group_scales, address, neutral_scales<Decoder, T>())
                     : ptx::load_word(address));
  return {scales.x * kHeadroom<Decoder, T>, scales.y * kHeadroom<Decoder, T>};
}

// The scales of one span, for this lane's two channels and its two tokens of each tile.
struct SpanScales {
  float2 channels;
  uint32_t tokens;  // The shared address of the span's float32 scale for each token, or 0.

  __device__ float2 of_tokens(int tile) const {
    if (!tokens) return {1, 1};
    return bit_cast<float2>(ptx::load_words(tokens + 32 * tile + threadIdx.x % 4 * 8));
  }

  // totals += the scaled sums, where sum(i) gives element i of a tile and `token` is of_tokens.
  template <class Sum>
  __device__ void add_tile(float (&totals)[4], float2 token, Sum sum) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = float(sum(i)) * (i % 2 ? token.y : token.x);
      totals[i] = fmaf(i / 2 ? channels.y : channels.x, value, totals[i]);
    }
  }

  // The same for the sum of x, given the shared address of the channels' zeros.
  __device__ SpanScales for_zeros(uint32_t zeros) const {
    const float2 zero = unpack_halves(ptx::load_word(zeros));
    return {{-zero.x * channels.x, -zero.y * channels.y}, tokens};
  }
};

}  // namespace jaxq::cuda
