#include "ffi/fused.h"

#include <algorithm>

#include "ffi/buffers.h"

namespace jaxq {
namespace {

constexpr size_t kPartOperands = 5;

void keep_channels(Weights& w, int64_t first, int64_t channels) {
  require(first >= 0 && first % kTileN == 0 && 0 < channels && channels <= w.n - first &&
              channels <= kMaxExtent / kMaxParts,
          "a part must lie in its matrix, and begin at a multiple of 16 channels");
  const FormatInfo format = format_info(w.format);
  w.codes += first / kTileN * format.tile_words;
  w.channel_scales += first;
  if (w.group_scales) {
    w.group_scales = static_cast<const char*>(w.group_scales) + first * format.scale_bytes;
  }
  if (w.zeros) w.zeros += first;
  w.n = channels;
}

Norm parse_norm(const Call& call, const ffi::AnyBuffer& gain, int64_t k) {
  if (gain.element_count() == 0) return {};
  require_shape(gain, "the gain", {k});
  const DType dtype = float_dtype(gain, "the gain");
  require(dtype != DType::kF16, "the gain must be bfloat16 or float32");
  return {gain.untyped_data(), dtype, attribute<float>(call, "gain_offset"),
          attribute<float>(call, "epsilon")};
}

FusedMatmul fused_matmul_of(const Call& call) {
  const auto firsts = attribute<ffi::Span<const int64_t>>(call, "first_channels");
  const auto channels = attribute<ffi::Span<const int64_t>>(call, "channels");
  const size_t count = channels.size();
  require(0 < count && count <= kMaxParts && firsts.size() == count, "there must be 1 to 3 parts");
  const auto gate = std::find(std::begin(kGateNames), std::end(kGateNames),
                              attribute<std::string_view>(call, "gate"));
  require(gate != std::end(kGateNames), "gate is unknown to this build");

  FusedMatmul fused{};
  fused.count = count;
  fused.gate = Gate(gate - kGateNames);
  const bool gated = fused.gate != Gate::kNone;
  require(!gated || (count == 2 && channels[0] == channels[1]), "a gate needs two parts of a size");
  require(call.results.size() == call.on_gpu + (gated ? 1 : count),
          "the results do not suit the parts");

  const ffi::AnyBuffer x = operand(call, count * kPartOperands);
  Shape rows = shape_of(x);
  require(!rows.empty(), "x must have shape [..., K]");
  require(!call.on_gpu || (x.element_type() == ffi::BF16 && rows.back() % 8 == 0),
          "x must be bfloat16, and K a multiple of 8");
  const int64_t k = rows.back();
  rows.pop_back();
  require(k > 0 && x.element_count() / k <= kMaxExtent, "x has no inputs, or too many tokens");

  for (size_t i = 0; i < count; ++i) {
    Matmul& part = fused.parts[i];
    part.weights = parse_weights(call, k, i * kPartOperands);
    require(part.weights.format != kSub1 && part.weights.stack == 1,
            "sub1 and stacks cannot be fused");
    require(!part.weights.zeros == !fused.parts[0].weights.zeros, "all parts or none have zeros");
    keep_channels(part.weights, firsts[i], channels[i]);
    part.x = x.untyped_data(), part.x_dtype = float_dtype(x, "x"), part.m = x.element_count() / k;
    if (!call.on_gpu) part.activations = parse_activations(call, part.weights.format);

    const ffi::AnyBuffer out = result(call, gated ? 0 : i);
    require_shape(out, "a result", append(rows, {channels[i]}));
    part.out = out.untyped_data(), part.out_dtype = float_dtype(out, "a result");
    if (const ffi::AnyBuffer bias = operand(call, i * kPartOperands + 4); bias.element_count()) {
      require_shape(bias, "bias", {channels[i]});
      part.bias = bias.untyped_data(), part.bias_dtype = float_dtype(bias, "bias");
    }
  }

  fused.norm = parse_norm(call, operand(call, count * kPartOperands + 1), k);
  require(!call.on_gpu || (uintptr_t(x.untyped_data()) | uintptr_t(fused.norm.gain)) % 16 == 0,
          "x and the gain must be aligned to 16 bytes");
  if (const auto residual = operand(call, count * kPartOperands + 2); residual.element_count()) {
    require(gated || count == 1, "a residual needs a lone result");
    require_shape(residual, "the residual", shape_of(result(call)));
    fused.residual = residual.untyped_data();
    fused.residual_dtype = float_dtype(residual, "the residual");
  }
  return fused;
}

}  // namespace

ffi::ErrorOr<FusedMatmul> parse_fused_matmul(const Call& call) {
  return guarded([&] { return fused_matmul_of(call); });
}

}  // namespace jaxq
