#include "ffi/attention.h"

#include "ffi/buffers.h"

namespace jaxq {
namespace {

constexpr int64_t kMaxQueries = 65535 * 128;  // What a grid of the smallest blocks can cover.

cuda::attention::Problem attention_of(const Call& call, const cuda::Device& device) {
  const Shape q = shape_of(operand(call, 0)), k = shape_of(operand(call, 1));
  require(q.size() == 4 && k.size() == 4, "q and k must have shape [batch, tokens, heads, dim]");
  require(k[2] > 0 && q[2] % k[2] == 0, "q's heads must be a multiple of k's");
  require(q[1] <= kMaxQueries && k[1] <= kMaxExtent && q[3] <= kMaxExtent &&
              double(q[0]) * q[2] * (q[1] / 64 + 1) <= kMaxExtent &&
              double(q[0]) * k[2] * (k[1] / 64 + 1) <= kMaxExtent,
          "there are too many tokens");

  cuda::attention::Problem p{};
  p.batch = q[0], p.queries = q[1], p.heads = q[2], p.keys = k[1], p.kv_heads = k[2];
  p.group_heads = p.heads / p.kv_heads;
  p.dtype = float_dtype(operand(call, 0), "q");
  require(p.dtype != DType::kF32, "q must be bfloat16 or float16");
  auto floats = [&](const ffi::AnyBuffer& buffer, const char* name, const Shape& shape) {
    const auto* data = data_of<uint16_t>(buffer, name, operand(call, 0).element_type(), shape);
    require(uintptr_t(data) % 16 == 0, "q, k, v and the result must be aligned to 16 bytes");
    return const_cast<uint16_t*>(data);
  };
  p.q = floats(operand(call, 0), "q", q);
  p.k = floats(operand(call, 1), "k", {q[0], k[1], k[2], q[3]});
  p.v = floats(operand(call, 2), "v", k);
  p.out = floats(result(call), "the result", q);
  auto lengths = [&](int index, const char* name) {
    const ffi::AnyBuffer buffer = operand(call, index);
    return buffer.element_count() ? data_of<int32_t>(buffer, name, ffi::S32, {q[0]}) : nullptr;
  };
  p.query_lengths = lengths(3, "query_seq_lengths");
  p.key_lengths = lengths(4, "key_value_seq_lengths");
  p.scale = attribute<float>(call, "scale");
  p.causal = attribute<bool>(call, "is_causal");

  p.plan = cuda::attention::plan_attention(p.keys, q[3], attribute<std::string_view>(call, "pv"),
                                           attribute<std::string_view>(call, "kernel"), device);
  require(p.plan.kernel != cuda::Kernel::kAuto, "attention needs sm_80 or later");
  const ffi::AnyBuffer workspace = result(call, 1);
  p.workspace = static_cast<char*>(workspace.untyped_data());
  require(workspace.size_bytes() >= q[0] * k[2] * p.plan.head_bytes() &&
              uintptr_t(p.workspace) % 16 == 0,
          "the workspace does not suit this GPU; export the program with pv=\"f16\"");
  return p;
}

}  // namespace

ffi::ErrorOr<cuda::attention::Problem> parse_attention(const Call& call,
                                                       const cuda::Device& device) {
  return guarded([&] { return attention_of(call, device); });
}

}  // namespace jaxq
