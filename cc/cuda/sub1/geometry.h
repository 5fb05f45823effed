// How the gather kernel divides its work.
#pragma once

namespace jaxq::cuda::gather {

constexpr int kWarps = 16;  // In a block, with a channel each.
constexpr int kMaxTokens = 4;

// Shared memory holds x as float32 [tokens][window], and then a word of flags.
struct Geometry {
  int tokens;  // In a block: 1 or kMaxTokens.
  int window;  // A multiple of 8 inputs.

  int shared_bytes() const { return 4 * (tokens * window + 1); }
};

}  // namespace jaxq::cuda::gather
