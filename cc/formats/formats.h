// The table of weight formats. A format is a decoder, which knows a packing and its levels, and a
// type of scale. Kernels are templates over the decoder, and take all else as data.
#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "formats/dense.h"
#include "formats/e2m1.h"
#include "formats/fp8.h"
#include "formats/int2.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/sub1.h"
#include "formats/table.h"
#include "formats/ternary.h"

namespace jaxq {

// Of a group's scale. One of a single byte is never negative, and at most 448.
enum class ScaleType : int32_t { kF16, kE8m0, kE4m3 };

constexpr int kPerChannel = -1;
constexpr int kSmallestGroup = 16, kLargestGroup = 128;
// An 8-bit mma sums this many inputs, which must share their scales.
constexpr int kSmallestQuantizedGroup = 32;

template <class... Decoders>
using OneOf = std::variant<Tag<Decoders>...>;

// cc/cuda/CMakeLists.txt reads this line.
using AnyDecoder = OneOf<Int8, Int4, Fp8, Int2, Ternary, Int3, Int5, Int6, Table4, E2m1>;

struct Format {
  const char* name;
  AnyDecoder decoder;
  ScaleType scale_type = ScaleType::kF16;
};

constexpr Format kFormats[] = {
    {"int8", Tag<Int8>{}},
    {"int6", Tag<Int6>{}},
    {"int5", Tag<Int5>{}},
    {"int4", Tag<Int4>{}},
    {"int3", Tag<Int3>{}},
    {"int2", Tag<Int2>{}},
    {"ternary", Tag<Ternary>{}},
    {"fp8", Tag<Fp8>{}},
    {"nf4", Tag<Table4>{}},
    {"lut4", Tag<Table4>{}},
    {"mxfp4", Tag<E2m1>{}, ScaleType::kE8m0},
    {"nvfp4", Tag<E2m1>{}, ScaleType::kE4m3},
};

using FormatId = int32_t;                        // An index into kFormats, or kSub1.
constexpr FormatId kSub1 = std::size(kFormats);  // It has no tiles, and so has kernels of its own.

inline std::optional<FormatId> find_format(std::string_view name) {
  if (name == "sub1") return kSub1;
  for (FormatId id = 0; id < kSub1; ++id) {
    if (name == kFormats[id].name) return id;
  }
  return std::nullopt;
}

// Returns visitor(Tag<Decoder>{}). Not for kSub1.
template <class Visitor>
auto visit_decoder(FormatId id, Visitor&& visitor) {
  return std::visit(visitor, kFormats[id].decoder);
}

// Whether there are CUDA kernels for this decoder and activations of this type.
template <class Decoder>
constexpr bool takes(Activations activations) {
  for (Activations partner : Decoder::kPartners) {
    if (partner == activations) return true;
  }
  return activations == Activations::kFloat;
}

inline bool takes(FormatId id, int64_t group_size, Activations activations) {
  if (id == kSub1 || (group_size != kPerChannel && group_size < kSmallestQuantizedGroup)) {
    return activations == Activations::kFloat;
  }
  return visit_decoder(id,
                       [=](auto tag) { return takes<typename decltype(tag)::Type>(activations); });
}

// What host code needs to know of a format in tiles.
struct FormatInfo {
  int tile_k, tile_words, scale_bytes;
  bool has_zeros, has_table;
  ScaleType scale_type;
};

inline FormatInfo format_info(FormatId id) {
  return visit_decoder(id, [=](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    return FormatInfo{Decoder::kTileK,    Decoder::kTileWords, Decoder::kScaleBytes,
                      Decoder::kHasZeros, Decoder::kHasTable,  kFormats[id].scale_type};
  });
}

}  // namespace jaxq
