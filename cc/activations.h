// The types that activations can be quantized to, and the arithmetic that all back ends share.
#pragma once

#include <optional>
#include <string_view>

#include "portable.h"

namespace jaxq {

enum class Activations : int32_t { kFloat, kInt8, kInt16, kInt4, kFp8 };

constexpr const char* kActivationNames[] = {"float", "int8", "int16", "int4", "fp8"};

inline std::optional<Activations> find_activations(std::string_view name) {
  for (size_t i = 0; i < std::size(kActivationNames); ++i) {
    if (name == kActivationNames[i]) return Activations(i);
  }
  return std::nullopt;
}

JAXQ_INLINE constexpr float largest_code(Activations type) {
  return type == Activations::kInt8    ? 127
         : type == Activations::kInt16 ? 32767
         : type == Activations::kInt4  ? 7
                                       : 448;
}

// A code is round_half_even(x * multiplier), and stands for code * scale.
struct ActivationScale {
  float multiplier, scale;

  // `peak` is the group's largest magnitude, or NaN if it holds one.
  JAXQ_INLINE ActivationScale(Activations type, float peak) {
    constexpr float kLeastPeak = 0x1p-110f;  // Keeps both numbers finite and normal.
    if (peak < kLeastPeak) peak = kLeastPeak;
    multiplier = largest_code(type) / peak;
    scale = peak / largest_code(type);
  }
};

}  // namespace jaxq
