// The table of weight formats. Kernels are templates over the decoders of those in tiles.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include "formats/fp8.h"
#include "formats/int2.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/sub1.h"
#include "formats/ternary.h"

namespace jaxq {

using Formats = std::tuple<Int8, Int4, Fp8, Int2, Ternary>;

using FormatId = int32_t;  // An index into Formats, or kSub1.
constexpr FormatId kFormatCount = std::tuple_size_v<Formats>;
constexpr FormatId kSub1 = kFormatCount;  // It has no tiles, and so has kernels of its own.

// Returns visitor(Tag<Format>{}). Not for kSub1.
template <FormatId kId = 0, class Visitor>
auto visit_format(FormatId id, Visitor&& visitor) {
  if constexpr (kId + 1 < kFormatCount) {
    if (id != kId) return visit_format<kId + 1>(id, visitor);
  }
  return visitor(Tag<std::tuple_element_t<kId, Formats>>{});
}

// Whether Format's weights can be multiplied by activations of this type.
template <class Format>
constexpr bool takes(Activations activations) {
  for (Activations partner : Format::kPartners) {
    if (partner == activations) return true;
  }
  return activations == Activations::kFloat;
}

inline bool takes(FormatId id, Activations activations) {
  if (id == kSub1) return activations == Activations::kFloat;
  return visit_format(id,
                      [=](auto tag) { return takes<typename decltype(tag)::Type>(activations); });
}

// What host code needs to know of a format in tiles.
struct FormatInfo {
  const char* name;
  int tile_k, tile_words;
  bool has_zeros;
};

inline FormatInfo format_info(FormatId id) {
  return visit_format(id, [](auto tag) {
    using Format = typename decltype(tag)::Type;
    return FormatInfo{Format::kName, Format::kTileK, Format::kTileWords, Format::kHasZeros};
  });
}

inline std::optional<FormatId> find_format(std::string_view name) {
  if (name == "sub1") return kSub1;
  for (FormatId id = 0; id < kFormatCount; ++id) {
    if (name == format_info(id).name) return id;
  }
  return std::nullopt;
}

}  // namespace jaxq
