#include "ffi/experts.h"

#include "ffi/buffers.h"

namespace jaxq {
namespace {

using namespace cuda::experts;

constexpr size_t kFirstMatrix = 3, kMatrixOperands = 5;

// The sort counts the vectors of a few hundred tokens in 32 bits.
constexpr int64_t kMaxWidth = 1 << 20;

// Still without x and a result.
Matmul parse_matrix(const Call& call, int index, int64_t k, int64_t rows, DType dtype) {
  constexpr SchemeNames kNames[] = {
      {"format0", "group_size0"}, {"format1", "group_size1"}, {"format2", "group_size2"}};
  const size_t first = kFirstMatrix + index * kMatrixOperands;
  require(operand(call, first + 1).dimensions().size() == 2,
          "each matrix must have shape [experts, K, N]");
  Matmul matmul{};
  const Weights& w = matmul.weights = parse_weights(call, k, first, kNames[index]);
  require(w.k % kVector == 0 && w.n % kVector == 0 && w.k <= kMaxWidth,
          "each K and N must be a multiple of 8, and K at most 2^20");
  matmul.activations = parse_activations(call, w.format, kNames[index]);
  matmul.m = rows;
  matmul.x_dtype = matmul.out_dtype = dtype;
  parse_bias(operand(call, first + 4), {w.stack, w.n}, matmul);
  return matmul;
}

Routing parse_routing(const Call& call, int64_t tokens) {
  const ffi::AnyBuffer choices = operand(call, 1), weights = operand(call, 2);
  require(choices.dimensions().size() == 2, "the choices must have shape [tokens, top]");
  const int64_t top = choices.dimensions().back();
  require(0 < top && top <= kMaxTop && tokens <= kMaxExtent / top,
          "a token must have 1 to 256 choices, and all tokens at most 2^30");
  require_shape(weights, "the choices' weights", {tokens, top});
  return {data_of<int32_t>(choices, "the choices", ffi::S32, {tokens, top}), weights.untyped_data(),
          float_dtype(weights, "the choices' weights"), int(tokens), int(top)};
}

Gating parse_gating(const Call& call) {
  const auto name = std::find(std::begin(kGateNames), std::end(kGateNames),
                              attribute<std::string_view>(call, "gate"));
  require(name != std::end(kGateNames) && Gate(name - kGateNames) != Gate::kNone,
          "gate is unknown to this build");
  return {Gate(name - kGateNames), attribute<float>(call, "slope"), attribute<float>(call, "limit"),
          attribute<bool>(call, "interleaved")};
}

void divide_workspace(Layer& layer, const ffi::AnyBuffer& workspace) {
  const int64_t rows = layer.routing.rows(), size = workspace.size_bytes();
  const Layout layout(layer.routing.experts, layer.ups[0].weights.k, layer.inner(),
                      layer.down.weights.n, size_of(layer.dtype()));
  require(size >= layout.bytes_besides() &&
              (rows == 0 || (size - layout.bytes_besides()) / rows >= layout.bytes_per_row()),
          "the workspace is too small");
  char* const start = static_cast<char*>(workspace.untyped_data());
  int64_t used = 0;
  auto take = [&](int64_t bytes) {
    char* array = start + used;
    used += ceil_div(bytes, Layout::kAlignment) * Layout::kAlignment;
    return array;
  };
  layer.group_sizes = reinterpret_cast<int32_t*>(take(layout.fixed));
  layer.places = reinterpret_cast<int32_t*>(take(4 * rows));
  char *outer = take(rows * layout.outer), *products = take(rows * layout.products);
  for (int i = 0; i < layer.up_count; ++i) {
    Matmul& up = layer.ups[i];
    up.x = outer, up.out = products + i * rows * layout.hidden, up.group_sizes = layer.group_sizes;
  }
  Matmul& down = layer.down;
  down.x = take(rows * layout.hidden), down.out = outer, down.group_sizes = layer.group_sizes;
  layer.matmul_workspace = start + used, layer.matmul_workspace_bytes = size - used;
}

Layer layer_of(const Call& call) {
  const ffi::AnyBuffer x = operand(call, 0), out = result(call);
  require(x.dimensions().size() == 2, "x must have shape [tokens, K]");
  const int64_t tokens = x.dimensions().front(), k = x.dimensions().back();
  const DType dtype = float_dtype(x, "x");

  Layer layer{parse_routing(call, tokens), parse_gating(call), x.untyped_data(), out.untyped_data(),
              float_dtype(out, "the result")};
  const int64_t rows = layer.routing.rows();
  layer.up_count = call.operands.size() > kFirstMatrix + 2 * kMatrixOperands ? 2 : 1;
  for (int i = 0; i < layer.up_count; ++i) layer.ups[i] = parse_matrix(call, 1 + i, k, rows, dtype);
  const Weights &first = layer.ups[0].weights, &last = layer.ups[layer.up_count - 1].weights;
  layer.down = parse_matrix(call, 0, layer.up_count == 2 ? first.n : first.n / 2, rows, dtype);
  require(0 < first.stack && first.stack <= kMaxExperts, "there must be 1 to 4096 experts");
  require(last.stack == first.stack && layer.down.weights.stack == first.stack,
          "the matrices must have the same number of experts");
  require(last.n == first.n, "the gate's and the up matrix must have the same number of channels");
  require(layer.up_count == 1 || !layer.gating.interleaved, "two matrices cannot be interleaved");
  layer.routing.experts = first.stack;
  require_shape(out, "the result", {tokens, layer.down.weights.n});
  require((uintptr_t(layer.x) | uintptr_t(layer.out)) % 16 == 0,
          "x and the result must be aligned to 16 bytes");
  divide_workspace(layer, result(call, 1));
  return layer;
}

}  // namespace

ffi::ErrorOr<Layer> parse_expert_mlp(const Call& call) {
  return guarded([&] { return layer_of(call); });
}

}  // namespace jaxq
