#include "cpu/byte_levels.h"

#include <algorithm>
#include <cmath>

namespace jaxq::cpu {

int byte_offset(FormatId format) {
  return visit_decoder(format, [](auto tag) { return kByteOffset<typename decltype(tag)::Type>; });
}

ByteLevels to_byte_levels(const float* table) {
  float peak = 0x1p-16f;
  for (int i = 0; i < kTableLevels; ++i) {
    if (!(std::abs(table[i]) <= 0x1p16f)) return {};
    // int8 reaches -128, but not 128.
    peak = std::max(peak, table[i] < 0 ? std::nextafter(-table[i], 0.0f) : table[i]);
  }
  ByteLevels levels{{}, std::ldexp(1.0f, std::ilogb(peak) - 6)};
  for (int i = 0; i < kTableLevels; ++i) {
    levels.values[i] = int8_t(table[i] / levels.unit);
    if (levels.values[i] * levels.unit != table[i]) return {};
  }
  return levels;
}

bool fits_bytes(const Weights& w) {
  if (w.format == kSub1 || std::holds_alternative<Tag<Fp8>>(kFormats[w.format].decoder)) {
    return false;
  }
  const int64_t tables = !w.levels ? 0 : w.levels_pitch ? w.stack : 1;
  for (int64_t matrix = 0; matrix < tables; ++matrix) {
    if (to_byte_levels(w.levels_of(matrix)).unit == 0) return false;
  }
  return true;
}

}  // namespace jaxq::cpu
