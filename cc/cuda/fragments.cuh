// From a lane's words of codes to tensor-core products.
#pragma once

#include "cuda/operands.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda {

// Two of a word's codes, exactly, as 16-bit floats.
template <class Decoder, class T>
__device__ __forceinline__ Pair<T> decode_pair(uint32_t word, int pair) {
  const AffinePair affine =
      std::is_same_v<T, half> ? Decoder::f16_pair(word, pair) : Decoder::bf16_pair(word, pair);
  return __hfma2(bit_cast<Pair<T>>(affine.bits), bit_cast<Pair<T>>(affine.factor),
                 bit_cast<Pair<T>>(affine.addend));
}

// As TileAt, in shared memory.
struct SharedTile {
  uint32_t address;

  __device__ uint32_t byte(int at) const { return ptx::load_byte(address + at); }
  __device__ uint32_t word(int at) const { return ptx::load_word(address + at); }
  __device__ void vector(uint32_t* four, int at) const { ptx::load_vector(four, address + at); }
};

// A lane's share of the codes of one row of tiles, over kInputs inputs.
template <class Decoder, class Operand, int kInputs>
class Codes {
  using Element = typename Operand::Element;
  static constexpr int kTiles = kInputs / Decoder::kTileK;
  static constexpr bool kReadsPairs = Operand::kBits == 16 && Decoder::kPairFactor != 1;
  static constexpr int kTileWords = Decoder::kLaneWords * (kReadsPairs ? Decoder::kPairs : 1);
  static_assert(kInputs % Decoder::kTileK == 0, "codes are loaded in whole tiles");

 public:
  static constexpr int kTileBytes = 4 * Decoder::kTileWords;

  // Fragments hold the codes times this.
  JAXQ_INLINE static constexpr int factor() {
    if constexpr (std::is_same_v<Element, int8_t>) return Decoder::kByteFactor;
    return kReadsPairs ? Decoder::kPairFactor : 1;
  }

  // What fragment<true> adds to each code.
  static constexpr int kOffset = std::is_same_v<Element, int8_t> ? Decoder::kFieldOffset : 0;

  // From shared memory, where successive K tiles lie `stride` bytes apart.
  __device__ Codes(uint32_t first_tile, int stride) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const SharedTile source{first_tile + tile * stride};
      if constexpr (kReadsPairs) {
        Decoder::read_pairs(words_ + tile * kTileWords, source, threadIdx.x % 32);
      } else {
        Decoder::read_lane(words_ + tile * kTileWords, source, threadIdx.x % 32);
      }
    }
  }

  // The A operand of mma number `step`. Its even registers hold channel 2g, and its odd 2g + 1.
  template <bool kWithOffset = false>
  __device__ void fragment(uint32_t (&a)[4], int step) const {
    constexpr int kPerWord = Operand::kBits / Decoder::kBits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = 2 * step + i / 2, part = index % kPerWord;
      const uint32_t word = words_[index / kPerWord * 2 + i % 2];
      if constexpr (kReadsPairs) {
        a[i] = words_[(index / kPerWord * 2 + i % 2) * kPerWord + part];
      } else if constexpr (std::is_same_v<Element, s4> || (kWithOffset && kOffset != 0)) {
        a[i] = word;
      } else if constexpr (std::is_same_v<Element, int8_t>) {
        a[i] = Decoder::s8_quad(word, part);
      } else if constexpr (std::is_same_v<Element, e4m3>) {
        a[i] = Decoder::e4m3_quad(word, part);
      } else {
        a[i] = bit_cast<uint32_t>(decode_pair<Decoder, Element>(word, part));
      }
    }
  }

  // The fragment of codes that are all 1. A fractional zero cannot come off the codes exactly, so
  // kernels multiply by this to get the sum of x, and take off zero times that.
  __device__ static void ones(uint32_t (&a)[4]) {
    a[0] = a[1] = a[2] = a[3] = std::is_same_v<Element, s4>       ? 0x11111111
                                : std::is_same_v<Element, int8_t> ? 0x01010101 * factor()
                                : std::is_same_v<Element, e4m3>   ? 0x38383838
                                                                  : kOnes<Element>;
  }

 private:
  uint32_t words_[kTiles * kTileWords];
};

template <class Decoder>
__device__ __forceinline__ bool has_zeros(const Weights& w) {
  return Decoder::kHasZeros && w.zeros;
}

// `address` is that of the scales for this lane's two channels, if the weights have any.
__device__ __forceinline__ float2 group_scales(const Weights& w, uint32_t address) {
  return unpack_halves(w.group_scales ? ptx::load_word(address) : kOnes<half>);
}

// Turns 16-bit fragments of codes into weights, for kernels that sum all of K in one accumulator.
// It holds one group's scales and zeros for this lane's two channels.
template <class T, bool kScales, bool kZeros, bool kMayLackScales = kZeros>
class Dequantizer {
 public:
  Dequantizer() = default;

  // From shared memory. Per-channel weights have no scales there.
  __device__ Dequantizer(const Weights& w, uint32_t scales, uint32_t zeros) {
    if constexpr (!kScales) return;
    float2 scale = kMayLackScales ? group_scales(w, scales) : unpack_halves(ptx::load_word(scales));
    if constexpr (std::is_same_v<T, half>)
      scale = {scale.x * kHalfHeadroom, scale.y * kHalfHeadroom};
    factor_ = narrow(scale);
    if constexpr (kZeros) {
      // The whole part of a zero comes off exactly, so nothing cancels after a rounding.
      const float2 zero = unpack_halves(ptx::load_word(zeros));
      whole_ = narrow({rintf(zero.x), rintf(zero.y)});
      part_ = narrow(
          {(__low2float(whole_) - zero.x) * scale.x, (__high2float(whole_) - zero.y) * scale.y});
    }
  }

  __device__ void apply(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto mine = [&](Pair<T> pair) {
        return i % 2 ? Pair<T>(pair.y, pair.y) : Pair<T>(pair.x, pair.x);
      };
      const auto codes = bit_cast<Pair<T>>(a[i]);
      if constexpr (kZeros) {
        a[i] =
            bit_cast<uint32_t>(__hfma2(__hsub2(codes, mine(whole_)), mine(factor_), mine(part_)));
      } else if constexpr (kScales) {
        a[i] = bit_cast<uint32_t>(__hmul2(codes, mine(factor_)));
      }
    }
  }

 private:
  __device__ static Pair<T> narrow(float2 pair) {
    if constexpr (std::is_same_v<T, half>) {
      return __float22half2_rn(pair);
    } else {
      return __float22bfloat162_rn(pair);
    }
  }

  Pair<T> factor_, whole_, part_;
};

// Formats that decode a whole tile at once are scaled even per channel, by 1. Given such fragments
// as they are, ptxas 13.0 reuses their registers while a wgmma still reads them.
template <class Decoder>
constexpr bool kAlwaysScaled = Decoder::kPairFactor != 1;

// Calls body(Tag<Dequantizer<...>>{}), so that the loop inside it has no branches.
template <class Decoder, class Operand, class Body>
__device__ __forceinline__ void visit_dequantizer(const Weights& w, Body body) {
  using T = typename Operand::Element;
  if constexpr (Operand::kQuantized) {
    body(Tag<Dequantizer<half, false, false>>{});
  } else if constexpr (kAlwaysScaled<Decoder>) {
    static_assert(!Decoder::kHasZeros, "this dequantizer takes off no zeros");
    body(Tag<Dequantizer<T, true, false, true>>{});
  } else if (has_zeros<Decoder>(w)) {
    body(Tag<Dequantizer<T, true, true>>{});
  } else if (w.group_scales) {
    body(Tag<Dequantizer<T, true, false>>{});
  } else {
    body(Tag<Dequantizer<T, false, false>>{});
  }
}

// The power of two that a GEMM's sums must still be multiplied by.
template <class Decoder, class Operand>
__device__ __forceinline__ float missing_factor(const Weights& w) {
  const bool has_headroom = std::is_same_v<typename Operand::Element, half> &&
                            (kAlwaysScaled<Decoder> || w.group_scales || w.zeros);
  return (has_headroom ? 1 / kHalfHeadroom : 1) /
         Codes<Decoder, Operand, Decoder::kTileK>::factor();
}

// mma results for kRows tiles of channels by kTiles tiles of 8 tokens. Of each tile, lane 4g + t
// holds element i for channel 2g + i / 2 and token 2t + i % 2.
template <class Operand, int kRows, int kTiles>
struct Sums {
  using Sum = typename Operand::Sum;
  static constexpr bool kHighAndLow = std::is_same_v<Sum, int> && Operand::kPlanes == 2;

  Sum planes[kHighAndLow ? 2 : 1][kRows][kTiles][4] = {};

  // An integer sum is exact.
  __device__ auto at(int row, int tile, int i) const {
    if constexpr (kHighAndLow) {
      return int64_t{256} * planes[0][row][tile][i] + planes[1][row][tile][i];
    } else {
      return planes[0][row][tile][i];
    }
  }

  // Of row 0. A span is short enough for 32 bits.
  __device__ Sum span_sum(int tile, int i) const { return Sum(at(0, tile, i)); }

  // Adds kSteps products. fragment(a, row, step) gives A, and tokens(tile) the shared address of
  // token `lane % 8` of a tile, at the first step. A second mma adds any `addend` fragment to A.
  template <int kSteps, class Fragment, class Tokens>
  __device__ void add(Fragment fragment, Tokens tokens, int plane_bytes,
                      const uint32_t* addend = nullptr) {
    constexpr int kAtOnce = kSteps % 2 ? 1 : 2;
#pragma unroll
    for (int step = 0; step < kSteps; step += kAtOnce) {
      uint32_t a[kRows * kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kRows * kAtOnce; ++i) fragment(a[i], i / kAtOnce, step + i % kAtOnce);
#pragma unroll
      for (int i = 0; i < Operand::kPlanes * kTiles; ++i) {
        const int plane = i / kTiles, tile = i % kTiles;
        uint32_t b[2 * kAtOnce];
        ptx::load_matrices(b, tokens(tile) + plane * plane_bytes + 32 * step +
                                  threadIdx.x / 8 % (2 * kAtOnce) * 16);
#pragma unroll
        for (int j = 0; j < kRows * kAtOnce; ++j) {
          const uint32_t b0 = b[j % kAtOnce * 2], b1 = b[j % kAtOnce * 2 + 1];
          multiply(plane, j / kAtOnce, tile, a[j], b0, b1);
          if (addend) {
            multiply(plane, j / kAtOnce, tile, {addend[0], addend[1], addend[2], addend[3]}, b0,
                     b1);
          }
        }
      }
    }
  }

 private:
  __device__ void multiply(int plane, int row, int tile, const uint32_t (&a)[4], uint32_t b0,
                           uint32_t b1) {
    if constexpr (kHighAndLow) {
      if (plane == 1) return ptx::mma<uint8_t>(planes[1][row][tile], a, b0, b1);
    }
    ptx::mma<typename Operand::Element>(planes[0][row][tile], a, b0, b1);
  }
};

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
