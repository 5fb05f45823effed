#include "ffi/validate.h"

#include "ffi/buffers.h"

namespace jaxq {
namespace {

int group_shift(int64_t group_size) {
  if (group_size == kPerChannel) return 31;
  for (int shift = 0; 1 << shift <= kLargestGroup; ++shift) {
    if (group_size == 1 << shift && group_size >= kSmallestGroup) return shift;
  }
  throw std::invalid_argument("group_size must be -1, or a power of two from " +
                              std::to_string(kSmallestGroup) + " to " +
                              std::to_string(kLargestGroup));
}

// The leading axes of the weights.
Shape stack_shape(const Call& call, size_t first = 0) {
  Shape shape = shape_of(operand(call, first + 1));
  require(!shape.empty(), "channel_scales must have shape [..., N]");
  shape.pop_back();
  return shape;
}

// The operands are the codes, the high levels, the low levels and the starts.
sub1::Streams parse_streams(const Call& call, const Shape& stack, int64_t n) {
  const Shape codes = shape_of(operand(call, 0));
  const int64_t length = codes.empty() ? 0 : codes.back();
  require(0 < length && length <= INT32_MAX, "a matrix must have between 1 and 2^31 - 1 codes");
  return {data_of<uint16_t>(operand(call, 0), "codes", ffi::U16, append(stack, {length})),
          data_of<int32_t>(operand(call, 3), "starts", ffi::S32, append(stack, {n})),
          data_of<float>(operand(call, 2), "lows", ffi::F32, append(stack, {n})), int32_t(length)};
}

// `rows` is the shape of x without its last axis.
void parse_x(const Call& call, Matmul& matmul, const Shape& rows) {
  const ffi::AnyBuffer x = operand(call, 4), x_scale = operand(call, 6);
  matmul.activations = parse_activations(call, matmul.weights.format);
  if (x.element_type() == ffi::S8) {
    require(matmul.activations == Activations::kInt8, "an int8 x needs int8 activations");
    matmul.x_dtype = DType::kS8;
  } else if (x.element_type() == ffi::S16) {
    require(matmul.activations == Activations::kInt16, "an int16 x needs int16 activations");
    matmul.x_dtype = DType::kS16;
  } else {
    matmul.x_dtype = float_dtype(x, "x");
  }
  if (x_scale.element_count() == 0) return;
  require(is_integer(matmul.x_dtype), "x_scale needs an integer x");
  matmul.one_x_scale = x_scale.dimensions().size() == 0;
  matmul.x_scale =
      data_of<float>(x_scale, "x_scale", ffi::F32, matmul.one_x_scale ? Shape{} : rows);
}

Matmul matmul_of(const Call& call) {
  const ffi::AnyBuffer x = operand(call, 4), bias = operand(call, 5);
  const Shape stack = stack_shape(call);
  Shape rows = shape_of(x);
  require(rows.size() > stack.size() && std::equal(stack.begin(), stack.end(), rows.begin()),
          "x must have shape [*stack, ..., K], with the leading axes of the weights");

  Matmul matmul{};
  matmul.weights = parse_weights(call, rows.back());
  rows.pop_back();
  matmul.m = 1;
  for (size_t axis = stack.size(); axis < rows.size(); ++axis) matmul.m *= rows[axis];
  matmul.x = x.untyped_data();
  parse_x(call, matmul, rows);
  require_shape(result(call), "the result", append(rows, {matmul.weights.n}));
  matmul.out = result(call).untyped_data();
  matmul.out_dtype = float_dtype(result(call), "the result");
  parse_bias(bias, append(stack, {matmul.weights.n}), matmul);
  return matmul;
}

Matmul ragged_dot_of(const Call& call) {
  const ffi::AnyBuffer x = operand(call, 4);
  const Shape experts = stack_shape(call);
  require(experts.size() == 1 && 0 < experts[0] && experts[0] <= kMaxExtent,
          "the weights must have shape [experts, K, N], with 1 to 2^30 experts");
  require(x.dimensions().size() == 2, "x must have shape [M, K]");

  Matmul matmul{};
  matmul.weights = parse_weights(call, x.dimensions().back());
  matmul.m = x.dimensions().front();
  matmul.x = x.untyped_data();
  matmul.x_dtype = float_dtype(x, "x");
  matmul.group_sizes = data_of<int32_t>(operand(call, 5), "group_sizes", ffi::S32, experts);
  if (call.operands.size() > 6)
    parse_bias(operand(call, 6), {experts[0], matmul.weights.n}, matmul);
  if (call.attributes.contains("activations")) {
    matmul.activations = parse_activations(call, matmul.weights.format);
  }
  require_shape(result(call), "the result", {matmul.m, matmul.weights.n});
  matmul.out = result(call).untyped_data();
  matmul.out_dtype = float_dtype(result(call), "the result");
  return matmul;
}

Dequantize dequantize_of(const Call& call) {
  require(result(call).dimensions().size() >= 2, "the result must have shape [..., N, K]");
  const Weights weights = parse_weights(call, result(call).dimensions().back());
  require_shape(result(call), "the result", append(stack_shape(call), {weights.n, weights.k}));
  const DType dtype = float_dtype(result(call), "the result");
  require(weights.format != kSub1 || dtype != DType::kF16, "sub1 cannot be written as float16");
  return {weights, result(call).untyped_data(), dtype};
}

}  // namespace

void parse_bias(const ffi::AnyBuffer& bias, const Shape& shape, Matmul& matmul) {
  if (bias.element_count() == 0) return;
  require_shape(bias, "bias", shape);
  matmul.bias = bias.untyped_data();
  matmul.bias_dtype = float_dtype(bias, "bias");
}

Activations parse_activations(const Call& call, FormatId format, const SchemeNames& names) {
  const auto activations = find_activations(attribute<std::string_view>(call, "activations"));
  require(activations.has_value(), "activations is unknown to this build");
  const bool takes_any = !call.on_gpu && format != kSub1;
  require(takes_any || takes(format, attribute<int64_t>(call, names.group_size), *activations),
          "activations does not suit the format and its group size");
  return *activations;
}

Weights parse_weights(const Call& call, int64_t k, size_t first, const SchemeNames& names) {
  const auto format = find_format(attribute<std::string_view>(call, names.format));
  require(format.has_value(), "format is unknown to this build");
  const auto group_size = attribute<int64_t>(call, names.group_size);
  const Shape stack = stack_shape(call, first);
  const int64_t n = operand(call, first + 1).dimensions().back();
  require(0 < k && k <= kMaxExtent && 0 < n && n <= kMaxExtent, "K and N must be in [1, 2^30]");

  Weights w{};
  w.format = *format;
  w.stack = operand(call, first + 1).element_count() / n;
  w.n = n;
  w.k = k;
  w.n_tiles = ceil_div(n, kTileN);
  w.group_shift = group_shift(group_size);
  w.groups = ((k - 1) >> w.group_shift) + 1;
  w.channel_scales =
      data_of<float>(operand(call, first + 1), "channel_scales", ffi::F32, append(stack, {n}));
  if (w.format == kSub1) {
    require(group_size == kPerChannel, "sub1 has no groups");
    require(first == 0, "sub1 cannot be fused");
    w.streams = parse_streams(call, stack, n);
    return w;
  }

  const FormatInfo info = format_info(w.format);
  w.k_tiles = ceil_div(k, info.tile_k);
  w.codes = data_of<uint32_t>(operand(call, first), "codes", ffi::U32,
                              append(stack, {w.k_tiles, w.n_tiles, info.tile_words}));
  const Shape per_group = append(stack, {w.groups, w.n_tiles * kTileN});
  w.scale_type = info.scale_type;
  if (group_size != kPerChannel) {
    const ffi::DataType dtype = info.scale_type == ScaleType::kF16 ? ffi::F16 : ffi::U8;
    w.group_scales = data_of<void>(operand(call, first + 2), "group_scales", dtype, per_group);
  } else {
    require(info.scale_type == ScaleType::kF16, "this format needs groups");
  }
  if (info.has_table) {
    const bool shared = operand(call, first + 3).dimensions().size() == 1;
    w.levels = data_of<float>(operand(call, first + 3), "levels", ffi::F32,
                              append(shared ? Shape{} : stack, {kTableLevels}));
    w.levels_pitch = shared ? 0 : kTableLevels;
  } else if (operand(call, first + 3).element_count() > 0) {
    require(info.has_zeros, "this format has no zeros");
    w.zeros = data_of<uint16_t>(operand(call, first + 3), "zeros", ffi::F16, per_group);
  }
  return w;
}

ffi::ErrorOr<Matmul> parse_matmul(const Call& call) {
  return guarded([&] { return matmul_of(call); });
}

ffi::ErrorOr<Matmul> parse_ragged_dot(const Call& call) {
  return guarded([&] { return ragged_dot_of(call); });
}

ffi::ErrorOr<Dequantize> parse_dequantize(const Call& call) {
  return guarded([&] { return dequantize_of(call); });
}

}  // namespace jaxq
