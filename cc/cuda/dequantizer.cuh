// Makes 16-bit fragments of weights, so that the tensor cores can sum across groups.
//
// A dequantizer holds one group's scales and zeros for this lane's two channels. It is made from
// their addresses in shared memory. Its weights are kShortfall times too small, besides what
// missing_factor says.
#pragma once

#include "cuda/scales.cuh"

namespace jaxq::cuda {

template <class T, class AnyCodes>
__device__ __forceinline__ void scaled_fragment(uint32_t (&a)[4], const AnyCodes& codes, int step,
                                                PerChannel<T> scales) {
  codes.fragment(a, step);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(a[i]), scales.for_register(i)));
  }
}

struct DequantizerBase {
  static constexpr bool kOftenInLargeGroups = false;
  static constexpr float kShortfall = 1;
};

struct Unscaled : DequantizerBase {
  Unscaled() = default;
  __device__ Unscaled(const Weights&, uint32_t, uint32_t) {}

  template <class AnyCodes>
  __device__ void fragment(uint32_t (&a)[4], const AnyCodes& codes, int step) const {
    codes.fragment(a, step);
  }
};

template <class Decoder, class T, bool kMayLackScales>
class Scaled : public DequantizerBase {
 public:
  static constexpr bool kOftenInLargeGroups = true;

  Scaled() = default;
  __device__ Scaled(const Weights& w, uint32_t scales, uint32_t)
      : scales_{narrow<T>(load_scales<Decoder, T, kMayLackScales>(w, scales))} {}

  template <class AnyCodes>
  __device__ void fragment(uint32_t (&a)[4], const AnyCodes& codes, int step) const {
    scaled_fragment(a, codes, step, scales_);
  }

 private:
  PerChannel<T> scales_;
};

// Read as a bfloat16, a byte is itself times 2^-133: the subnormals and the first binade are evenly
// spaced. So one multiply-add both takes off an integer's offset and scales it. The offset is a
// power of two, so the result is rounded only once.
template <class Decoder>
class ScaledIntegers : public DequantizerBase {
 public:
  static constexpr bool kOftenInLargeGroups = true;
  static constexpr float kShortfall = 0x1p8f;  // Keeps the factor, of up to 4 * 2^125, finite.

  ScaledIntegers() = default;
  __device__ ScaledIntegers(const Weights& w, uint32_t scales, uint32_t)
      : scales_(narrow<bf16>(load_scales<Decoder, bf16, true>(w, scales))) {}

  template <class AnyCodes>
  __device__ void fragment(uint32_t (&a)[4], const AnyCodes& codes, int step) const {
    using P = Pair<bf16>;
    auto times_power_of_two = [&](int exponent, uint32_t sign) {
      return PerChannel<bf16>{
          __hmul2(scales_, bit_cast<P>((sign | (127 + exponent) << 7) * 0x10001))};
    };
    const auto factor = times_power_of_two(133 - 8 - AnyCodes::place(step), 0);
    const auto addend = times_power_of_two(Decoder::kCodeBits - 1 - 8, 0x8000);
    codes.unsigned_fragment(a, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = bit_cast<uint32_t>(
          __hfma2(bit_cast<P>(a[i]), factor.for_register(i), addend.for_register(i)));
    }
  }

 private:
  Pair<bf16> scales_;
};

template <class Decoder, class T, bool kMayLackScales>
class ScaledWithZeros : public DequantizerBase {
 public:
  static constexpr bool kOftenInLargeGroups = std::is_same_v<Decoder, Int4>;

  ScaledWithZeros() = default;

  // The whole part of a zero comes off exactly, so nothing cancels after a rounding.
  __device__ ScaledWithZeros(const Weights& w, uint32_t scales, uint32_t zeros) {
    constexpr float kLargest = 1 << (Decoder::kCodeBits - 1);
    auto nearest = [](float zero) { return rintf(fminf(fmaxf(zero, -kLargest), kLargest)); };
    const float2 scale = load_scales<Decoder, T, kMayLackScales>(w, scales);
    const float2 zero = unpack_halves(ptx::load_word(zeros));
    const float2 whole{nearest(zero.x), nearest(zero.y)};
    scales_.pair = narrow<T>(scale);
    whole_.pair = narrow<T>(whole);
    part_.pair = narrow<T>({(whole.x - zero.x) * scale.x, (whole.y - zero.y) * scale.y});
  }

  template <class AnyCodes>
  __device__ void fragment(uint32_t (&a)[4], const AnyCodes& codes, int step) const {
    codes.fragment_less(a, step, whole_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = bit_cast<uint32_t>(
          __hfma2(bit_cast<Pair<T>>(a[i]), scales_.for_register(i), part_.for_register(i)));
    }
  }

 private:
  PerChannel<T> scales_, whole_, part_;
};

// For e2m1. The scales also make up for the shortfall of its fragments, and no product is rounded.
template <class Decoder, class T>
class ScaledByBytes : public DequantizerBase {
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
      scales_.pair = narrow<half>(__bfloat1622float2(factors));
    } else {
      scales_.pair = factors;
    }
  }

  template <class AnyCodes>
  __device__ void fragment(uint32_t (&a)[4], const AnyCodes& codes, int step) const {
    scaled_fragment(a, codes, step, scales_);
  }

 private:
  PerChannel<T> scales_;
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
      if (w.zeros) return body(Tag<ScaledWithZeros<Decoder, T, true>>{});
    }
    if constexpr (Decoder::kIsInteger && std::is_same_v<T, bf16>) {
      body(Tag<ScaledIntegers<Decoder>>{});
    } else if constexpr (kAlwaysScaled || !Decoder::kOftenPerChannel) {
      body(Tag<Scaled<Decoder, T, true>>{});
    } else if (w.group_scales) {
      body(Tag<Scaled<Decoder, T, false>>{});
    } else {
      body(Tag<Unscaled>{});
    }
  }
}

// The dequantizers of kSpans spans, where make(span) loads one. The four lanes of a quad have the
// same channels, so each loads every fourth span's, and they pass them round.
template <class Dequantizer, int kSpans>
class SpanDequantizers {
  static constexpr bool kShared = kSpans > 1 && !std::is_empty_v<Dequantizer>;

 public:
  template <class Make>
  __device__ SpanDequantizers(Make make, int lane) {
#pragma unroll
    for (int i = 0; i < ceil_div(kSpans, 4); ++i) own_[i] = make(4 * i + (lane & (kSpans - 1) & 3));
  }

  // For a whole warp.
  __device__ Dequantizer operator[](int span) const {
    Dequantizer dequantizer = own_[span / 4];
    if constexpr (kShared) {
      uint32_t words[sizeof(Dequantizer) / 4];
      memcpy(words, &dequantizer, sizeof(words));
#pragma unroll
      for (uint32_t& word : words) word = __shfl_sync(~0u, word, span % 4, 4);
      memcpy(&dequantizer, words, sizeof(words));
    }
    return dequantizer;
  }

 private:
  Dequantizer own_[ceil_div(kSpans, 4)];
};

}  // namespace jaxq::cuda
