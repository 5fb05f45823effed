// From the words of a tile to the A fragments of the tensor cores.
#pragma once

#include "cuda/encoders.cuh"
#include "cuda/levels.cuh"

namespace jaxq::cuda {

// A 16-bit float for each of a lane's two channels.
template <class T>
struct PerChannel {
  Pair<T> pair;

  // For register i of a fragment: its channel's, twice.
  __device__ Pair<T> for_register(int i) const {
    return i % 2 ? Pair<T>(pair.y, pair.y) : Pair<T>(pair.x, pair.x);
  }
};

template <class Decoder, class T>
__device__ __forceinline__ AffinePair affine_pair(uint32_t word, int pair) {
  return std::is_same_v<T, half> ? Decoder::f16_pair(word, pair) : Decoder::bf16_pair(word, pair);
}

// Two of a word's codes as 16-bit floats, for a decoder without a table.
template <class Decoder, class T>
__device__ __forceinline__ uint32_t decode_pair(uint32_t word, int pair) {
  if constexpr (Decoder::kScaleBytes == 1) {
    return std::is_same_v<T, half> ? Decoder::short_f16_pair(word, pair)
                                   : Decoder::short_bf16_pair(word, pair);
  } else {
    const AffinePair affine = affine_pair<Decoder, T>(word, pair);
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
template <class Decoder, class Encoder, int kInputs, class Table = LevelsInShared>
class Codes {
  using Element = typename Encoder::Element;
  static constexpr int kTiles = kInputs / Decoder::kTileK;
  static constexpr bool kReadsPairs = Encoder::kBits == 16 && Decoder::kDecodesTiles;
  static constexpr int kTileWords = Decoder::kLaneWords * (kReadsPairs ? Decoder::kPairs : 1);
  static_assert(kInputs % Decoder::kTileK == 0, "codes are loaded in whole tiles");

 public:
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
  __device__ Codes(uint32_t first_tile, int stride, const Table& levels,
                   int lane = threadIdx.x % 32)
      : levels_(levels) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const SharedTile source{first_tile + tile * stride};
      if constexpr (kReadsPairs) {
        Decoder::read_pairs(words_ + tile * kTileWords, source, lane);
      } else {
        Decoder::read_lane(words_ + tile * kTileWords, source, lane);
      }
    }
  }

  // The later half of the codes takes the place of the earlier, for a loop that has no index.
  __device__ void drop_half() {
    constexpr int kHalf = kTiles * kTileWords / 2;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) words_[i] = words_[kHalf + i];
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
      } else if constexpr (Decoder::kHasTable) {
        a[i] = levels_.pair(word, part);
      } else {
        a[i] = decode_pair<Decoder, Element>(word, part);
      }
    }
  }

  // The same, less `whole`, which is an integer in the range of the codes. That is exact. It is
  // also free where the decoder's addend is a constant, with room for the difference.
  __device__ void fragment_less(uint32_t (&a)[4], int step, PerChannel<Element> whole) const {
    using P = Pair<Element>;
    if constexpr (Decoder::kCodeBits == 8) {
      fragment(a, step);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i] = bit_cast<uint32_t>(__hsub2(bit_cast<P>(a[i]), whole.for_register(i)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = 2 * step + i / 2;
        const AffinePair affine = affine_pair<Decoder, Element>(
            words_[index / Decoder::kPairs * 2 + i % 2], index % Decoder::kPairs);
        const PerChannel<Element> addend{__hsub2(bit_cast<P>(affine.addend), whole.pair)};
        a[i] = bit_cast<uint32_t>(
            __hfma2(bit_cast<P>(affine.bits), bit_cast<P>(affine.factor), addend.for_register(i)));
      }
    }
  }

  // For integer codes. Each half of a register holds its code plus half the range, place(step) bits
  // up in the low byte. So all the fields of a byte share one shift.
  __device__ void unsigned_fragment(uint32_t (&a)[4], int step) const {
    constexpr uint32_t kBoth = 0x00010001, kSign = kBoth << (Decoder::kCodeBits - 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words_[2 * step / Decoder::kPairs * 2 + i % 2] >> 8 * (i / 2);
      a[i] = mask_and_flip(word, (2 * kSign - kBoth) << place(step), kSign << place(step));
    }
  }

  __device__ static constexpr int place(int step) { return step * Decoder::kBits % 8; }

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
