// A region's codes in the L1 cache, as the dot products read them.
#pragma once

#include "cpu/dot/scaling.h"
#include "cpu/region.h"

namespace jaxq::cpu::JAXQ_ISA {

// Bytes kFirst and kFirst + 2 of each lane, which are of neighbouring inputs, in 16 bits.
template <class Code, int kFirst>
JAXQ_INLINE Words pair_of_bytes(Words bytes) {
  if constexpr (std::is_integral_v<Code>) {
    return Words(ShortPairs(bytes << (8 - 8 * kFirst)) >> 8);
  } else {
    const Floats low = __builtin_convertvector(Ints(bytes << (24 - 8 * kFirst)) >> 24, Floats);
    const Floats high = __builtin_convertvector(Ints(bytes << (8 - 8 * kFirst)) >> 24, Floats);
    return Words(low) >> 16 | Words(high);  // Their lower halves are zeros.
  }
}

// Calls keep(vector, step, weights) for all of a tile. A step has the inputs that fill a lane.
template <class Instruction, class Unpacker, class Keep>
JAXQ_INLINE void for_each_step(const Unpacker& unpacker, const uint32_t* tile, Keep keep) {
  using Code = typename Instruction::Code;
  unpacker.read(tile, [&](int v, int stretch, int t, Words quads) JAXQ_INLINED {
    constexpr uint8_t kUnwanted = Instruction::kUnsigned ? 0 : Unpacker::kOffset;
    const auto bytes = Words(ByteLanes(quads) - kUnwanted);
    if constexpr (sizeof(Code) == 1) {
      keep(v, stretch * kStretchQuads + t, bytes);
    } else {
      keep(v, 2 * stretch * kStretchQuads + t, pair_of_bytes<Code, 0>(bytes));
      keep(v, (2 * stretch + 1) * kStretchQuads + t, pair_of_bytes<Code, 1>(bytes));
    }
  });
}

template <class Decoder>
JAXQ_INLINE void prefetch_tile(const uint32_t* tile) {
  JAXQ_UNROLL
  for (int word = 0; word < Decoder::kTileWords; word += kCacheLine / 4) {
    __builtin_prefetch(tile + word);
  }
}

constexpr int kDotVectors = 4, kDotChannels = kDotVectors * kLanes;  // A panel's width.

template <class Instruction>
struct CodePanel {
  using Row = CodeRow<Instruction>;
  static constexpr bool kIsInteger = std::is_integral_v<typename Instruction::Code>;
  static constexpr int kStepK = Instruction::kStepK;

  template <class Unpacker>
  JAXQ_NOINLINE CodePanel(const Unpacker& unpacker, const Region& region)
      : groups(region),
        depth(region.depth()),
        group_depth(JAXQ_ISA::group_depth(region.operands.weights)),
        offset(Unpacker::kOffset),
        has_zeros(region.operands.weights.zeros) {
    using Decoder = typename Unpacker::Decoder;
    const Operands& operands = region.operands;
    const int64_t pitch = int64_t{operands.weights.n_tiles} * Decoder::kTileWords;
    JAXQ_KEEP_LOOP
    for (int channel = 0; channel < kDotChannels; channel += kTileN) {
      const auto* tile = operands.codes<Decoder>(region.corner.k, region.corner.channel + channel);
      const auto* upcoming = operands.codes<Decoder>(region.next.k, region.next.channel + channel);
      JAXQ_KEEP_LOOP
      for (int k = 0; k < depth; k += Decoder::kTileK, tile += pitch, upcoming += pitch) {
        prefetch_tile<Decoder>(upcoming);
        Words* corner = &steps[k / kStepK][channel / kLanes];
        for_each_step<Instruction>(unpacker, tile, [&](int v, int step, Words w) JAXQ_INLINED {
          corner[step * kDotVectors + v] = w;
        });
      }
    }
  }

  template <bool kZeros>
  JAXQ_INLINE GroupScaler<Instruction, kZeros> scaler(int group, int vector) const {
    return {groups.scales(group)[vector], kZeros ? groups.zeros(group)[vector] : Floats{}};
  }

  // Of weights that have no groups, or null.
  JAXQ_INLINE const Floats* zeros(int vector) const {
    return has_zeros ? groups.zeros(0) + vector : nullptr;
  }

  const Groups<kDotVectors> groups;
  const int depth, group_depth, offset;
  const bool has_zeros;
  alignas(kCacheLine) Words steps[kDepth / kStepK][kDotVectors];
};

}  // namespace jaxq::cpu::JAXQ_ISA
