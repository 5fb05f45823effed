// Turns 16-bit fragments of codes into weights, so that the tensor cores can sum across groups.
//
// A dequantizer holds one group's scales and zeros for this lane's two channels. It is made from
// their addresses in shared memory.
#pragma once

#include "cuda/scales.cuh"

namespace jaxq::cuda {

// For register i of a fragment: its channel's half of `channels`, twice.
template <class Pair>
__device__ __forceinline__ Pair for_register(int i, Pair channels) {
  return i % 2 ? Pair(channels.y, channels.y) : Pair(channels.x, channels.x);
}

template <class Pair>
__device__ __forceinline__ void scale_fragment(uint32_t (&a)[4], Pair scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(a[i]), for_register(i, scales)));
  }
}

struct Unscaled {
  Unscaled() = default;
  __device__ Unscaled(const Weights&, uint32_t, uint32_t) {}
  __device__ void apply(uint32_t (&)[4]) const {}
};

template <class Decoder, class T, bool kMayLackScales>
class Scaled {
 public:
  Scaled() = default;
  __device__ Scaled(const Weights& w, uint32_t scales, uint32_t)
      : scales_(narrow<T>(kMayLackScales ? load_scales_if_any<Decoder, T>(w, scales)
                                         : load_scales<Decoder, T>(scales))) {}

  __device__ void apply(uint32_t (&a)[4]) const { scale_fragment(a, scales_); }

 private:
  Pair<T> scales_;
};

template <class Decoder, class T>
class ScaledWithZeros {
 public:
  ScaledWithZeros() = default;

  // The whole part of a zero comes off exactly, so nothing cancels after a rounding.
  __device__ ScaledWithZeros(const Weights& w, uint32_t scales, uint32_t zeros) {
    const float2 scale = load_scales_if_any<Decoder, T>(w, scales);
    const float2 zero = unpack_halves(ptx::load_word(zeros));
    scales_ = narrow<T>(scale);
    whole_ = narrow<T>({rintf(zero.x), rintf(zero.y)});
    part_ = narrow<T>(
        {(__low2float(whole_) - zero.x) * scale.x, (__high2float(whole_) - zero.y) * scale.y});
  }

  __device__ void apply(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair<T> codes = __hsub2(bit_cast<Pair<T>>(a[i]), for_register(i, whole_));
      a[i] = bit_cast<uint32_t>(__hfma2(codes, for_register(i, scales_), for_register(i, part_)));
    }
  }

 private:
  Pair<T> scales_, whole_, part_;
};

// For e2m1. The scales also make up for the shortfall of its fragments, and no product is rounded.
template <class Decoder, class T>
class ScaledByBytes {
 public:
  ScaledByBytes() = default;

  // Moved to its place in a bfloat16, an e8m0 is its value, and an e4m3 is 2^120 times too small.
  __device__ ScaledByBytes(const Weights& w, uint32_t scales, uint32_t) {
    using Wide = Pair<bf16>;
    const bool e8m0 = w.scale_type == ScaleType::kE8m0;
    const uint32_t bits = permute(ptx::load_short(scales), 0, 0x4140) * (e8m0 ? 128 : 16);
    const Wide values =
        __hmul2(bit_cast<Wide>(bits), bit_cast<Wide>(e8m0 ? 0x3f803f80 : 0x7b807b80));
    constexpr bool kHalf = std::is_same_v<T, half>;
    constexpr float kFactor =
        kHeadroom<Decoder, T> * (kHalf ? Decoder::kF16Shortfall : Decoder::kBF16Shortfall);
    const Wide factors = __hmul2(values, narrow<bf16>({kFactor, kFactor}));
    if constexpr (kHalf) {
      scales_ = narrow<half>(__bfloat1622float2(factors));
    } else {
      scales_ = factors;
    }
  }

  __device__ void apply(uint32_t (&a)[4]) const { scale_fragment(a, scales_); }

 private:
  Pair<T> scales_;
};

// Calls body(Tag<Dequantizer>{}) with the one that the weights need, so that the loop inside has no
// such choice to make. If kAlwaysScaled, weights without group scales are multiplied by 1.
template <class Decoder, class Encoder, bool kAlwaysScaled = false, class Body>
__device__ __forceinline__ void visit_dequantizer(const Weights& w, Body body) {
  using T = typename Encoder::Element;
  if constexpr (Encoder::kQuantized) {
    body(Tag<Unscaled>{});
  } else if constexpr (Decoder::kScaleBytes == 1) {
    body(Tag<ScaledByBytes<Decoder, T>>{});
  } else {
    if constexpr (Decoder::kHasZeros) {
      if (w.zeros) return body(Tag<ScaledWithZeros<Decoder, T>>{});
    }
    if constexpr (kAlwaysScaled || !Decoder::kOftenPerChannel) {
      body(Tag<Scaled<Decoder, T, true>>{});
    } else if (w.group_scales) {
      body(Tag<Scaled<Decoder, T, false>>{});
    } else {
      body(Tag<Unscaled>{});
    }
  }
}

// A dequantizer for each of kSteps mmas of 16 inputs. make(step) loads one, which is done only as
// often as groups of that size can begin.
template <class Dequantizer, int kSteps, class Make>
__device__ __forceinline__ void load_dequantizers(Dequantizer (&of_step)[kSteps], const Weights& w,
                                                  Make make) {
  auto load = [&](int first, int stride, int shared_by) {
#pragma unroll
    for (int step = first; step < kSteps; step += stride) {
      of_step[step] = make(step);
#pragma unroll
      for (int i = 1; i < shared_by; ++i) of_step[step + i] = of_step[step];
    }
  };
  load(0, kSteps, kSteps);
  if ((16 * kSteps - 1) >> w.group_shift == 0) return;
  load(2, 2, 2);
  if (16 >> w.group_shift != 0) load(1, 2, 1);
}

}  // namespace jaxq::cuda
