// A validated attention call, the kernel that it takes, and the layout of its workspace.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cuda/plan.h"

namespace jaxq::cuda::attention {

constexpr int kTileKeys = 128;
constexpr int kKeyScales = 4;   // In a tile. Key j has scale j % 8 / 2, so a lane meets only one.
constexpr int kMaxChunks = 32;  // Of a head's keys, whose statistics are gathered side by side.

// One tile of keys and values, just as the tensor cores read it from shared memory. Both matrices
// are [16 bytes of the summed axis][row]: keys by channels, and channels by keys.
struct TileLayout {
  int head_dim, value_bytes;

  JAXQ_INLINE constexpr int values() const { return kTileKeys * head_dim; }
  JAXQ_INLINE constexpr int scales() const { return values() * (1 + value_bytes); }
  JAXQ_INLINE constexpr int bytes() const { return scales() + 128; }
};

struct Plan {
  Kernel kernel;  // kWgmma, kMma, or kAuto if the card has neither.
  TileLayout tile;
  int tiles, chunks;

  // A head's workspace holds its tiles, the values' scales [head_dim], and then for each chunk the
  // keys' share of the mean and the values' peak, [2][head_dim].
  JAXQ_INLINE int64_t value_scales() const { return int64_t{tiles} * tile.bytes(); }
  JAXQ_INLINE int64_t statistics() const { return value_scales() + 4 * tile.head_dim; }
  JAXQ_INLINE int64_t head_bytes() const { return statistics() + 8 * chunks * tile.head_dim; }
};

// Throws std::invalid_argument if the names are unknown, or the device cannot run the kernel.
inline Plan plan_attention(int keys, int head_dim, std::string_view pv, std::string_view name,
                           const Device& device) {
  auto require = [](bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
  };
  require(head_dim == 64 || head_dim == 128, "the head dimension must be 64 or 128");
  require(pv == "fp8" || pv == "f16", "pv must be fp8 or f16");
  require(name == "auto" || name == "wgmma" || name == "mma", "the kernel must be wgmma or mma");
  require(name != "wgmma" || device.has_wgmma,
          "the wgmma kernel was asked for, but it needs a Hopper GPU, and a build for sm_90a");
  require(name != "mma" || device.architecture >= 80,
          "the mma kernel was asked for, but it needs sm_80 or later");

  const Kernel kernel = device.has_wgmma && name != "mma" ? Kernel::kWgmma
                        : device.architecture >= 80       ? Kernel::kMma
                                                          : Kernel::kAuto;
  const int tiles = ceil_div(keys, kTileKeys);
  return {kernel,
          {head_dim, pv == "fp8" && multiplies_fp8(device.architecture) ? 1 : 2},
          tiles,
          std::clamp(tiles / 2, 1, kMaxChunks)};
}

// out = softmax(scale * q k^T) v. Keys past a sequence's length are absent, and queries past it
// give zeros, as do all those of a sequence without keys.
struct Problem {
  const uint16_t* q;  // [batch, queries, heads, head_dim]
  const uint16_t* k;  // [batch, keys, kv_heads, head_dim]
  const uint16_t* v;
  uint16_t* out;
  const int32_t* query_lengths;  // [batch], or null
  const int32_t* key_lengths;
  char* workspace;
  int batch, queries, keys, heads, kv_heads;
  int group_heads;  // heads / kv_heads
  DType dtype;
  float scale;
  bool causal;
  Plan plan;
};

}  // namespace jaxq::cuda::attention
