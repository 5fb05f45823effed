// From the words of a tile to the A fragments of the tensor cores.
#pragma once

#include "cuda/encoders.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda {

// A matrix's table of levels, rounded to T and kept in registers. Empty if the decoder has none.
template <class Decoder, class T>
struct Levels {
  ByteTable low, high;

  Levels() = default;
  __device__ explicit Levels(const float* table) {
    if constexpr (Decoder::kHasTable) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(table) + i);
        const auto first = bit_cast<uint32_t>(narrow<T>({four.x, four.y}));
        const auto second = bit_cast<uint32_t>(narrow<T>({four.z, four.w}));
        low.words[i] = permute(first, second, 0x6420);
        high.words[i] = permute(first, second, 0x7531);
      }
    }
  }
};

// Two of a word's codes as 16-bit floats.
template <class Decoder, class T>
__device__ __forceinline__ uint32_t decode_pair(uint32_t word, int pair,
                                                const Levels<Decoder, T>& levels) {
  constexpr bool kHalf = std::is_same_v<T, half>;
  if constexpr (Decoder::kHasTable) {
    return Decoder::look_up_pair(word, pair, levels.low, levels.high);
  } else if constexpr (Decoder::kScaleBytes == 1) {
    return kHalf ? Decoder::short_f16_pair(word, pair) : Decoder::short_bf16_pair(word, pair);
  } else {
    const AffinePair affine =
        kHalf ? Decoder::f16_pair(word, pair) : Decoder::bf16_pair(word, pair);
    return bit_cast<uint32_t>(__hfma2(bit_cast<Pair<T>>(affine.bits),
                                      bit_cast<Pair<T>>(affine.factor),
                                      bit_cast<Pair<T>>(affine.addend)));
  }
}

// As TileAt, in shared memory.
struct SharedTile {
  uint32_t address;

  __device__ uint32_t byte(int at) const { return ptx::load_byte(address + at); }
  __device__ uint32_t word(int at) const { return ptx::load_word(address + at); }
  __device__ void vector(uint32_t* four, int at) const { ptx::load_vector(four, address + at); }
};

// A lane's share of the codes of one row of tiles, over kInputs inputs.
template <class Decoder, class Encoder, int kInputs>
class Codes {
  using Element = typename Encoder::Element;
  static constexpr int kTiles = kInputs / Decoder::kTileK;
  static constexpr bool kReadsPairs = Encoder::kBits == 16 && Decoder::kDecodesTiles;
  static constexpr int kTileWords = Decoder::kLaneWords * (kReadsPairs ? Decoder::kPairs : 1);
  static_assert(kInputs % Decoder::kTileK == 0, "codes are loaded in whole tiles");

 public:
  using Table = Levels<Decoder, Element>;
  static constexpr int kTileBytes = 4 * Decoder::kTileWords;

  // Whether the 16-bit fragments are finished once the codes are loaded, and only handed out later.
  static constexpr bool kHoldsFragments = kReadsPairs;

  // Fragments hold the codes times this.
  JAXQ_INLINE static constexpr int factor() {
    if constexpr (std::is_same_v<Element, int8_t>) return Decoder::kByteFactor;
    return kReadsPairs ? Decoder::kPairFactor : 1;
  }

  // What fragment<true> adds to each code.
  static constexpr int kOffset = std::is_same_v<Element, int8_t> ? Decoder::kFieldOffset : 0;

  // From shared memory, where successive K tiles lie `stride` bytes apart.
  __device__ Codes(uint32_t first_tile, int stride, const Table& levels) : levels_(levels) {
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
    constexpr int kPerWord = Encoder::kBits / Decoder::kBits;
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
        a[i] = decode_pair(word, part, levels_);
      }
    }
  }

  // Each register of the fragment of codes that are all 1. A fractional zero cannot come off the
  // codes exactly, so kernels multiply by this to get the sum of x, and take off zero times that.
  __device__ static constexpr uint32_t ones() {
    return std::is_same_v<Element, s4>       ? 0x11111111
           : std::is_same_v<Element, int8_t> ? 0x01010101 * factor()
           : std::is_same_v<Element, e4m3>   ? 0x38383838
                                             : kOnes<Element>;
  }

  __device__ static void ones(uint32_t (&a)[4]) { a[0] = a[1] = a[2] = a[3] = ones(); }

 private:
  const Table& levels_;
  uint32_t words_[kTiles * kTileWords];
};

}  // namespace jaxq::cuda
