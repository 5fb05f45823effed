#include "ffi/cached.h"

#include "cuda/cached/problem.h"
#include "ffi/buffers.h"

namespace jaxq {
namespace {

constexpr int64_t kMaxGrid = 65535, kMaxRows = kMaxGrid * cuda::cached::kLargeTileRows;

// bfloat16 and fp8 are stored as their bits, since XLA on a CPU cannot update them in place.
CacheFormat cache_format(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::U16:
      return CacheFormat::kBF16;
    case ffi::F16:
      return CacheFormat::kF16;
    case ffi::S8:
      return CacheFormat::kInt8;
    case ffi::U8:
      return CacheFormat::kFp8;
    case ffi::F32:
      return CacheFormat::kF32;
    default:
      throw std::invalid_argument("the cache must be bfloat16, float16, float32, int8 or fp8");
  }
}

template <class T>
T* aligned(const T* data) {
  require(uintptr_t(data) % 16 == 0, "the arrays of vectors must be aligned to 16 bytes");
  return const_cast<T*>(data);
}

void parse_cache(const Call& call, CachedCall& parsed) {
  CachedAttention& p = parsed.problem;
  auto updated = [&](size_t operand_index, size_t result_index, const char* name,
                     ffi::DataType dtype, const Shape& shape) {
    const ffi::AnyBuffer target = result(call, result_index);
    const void* source = data_of<void>(operand(call, operand_index), name, dtype, shape);
    if (source != data_of<void>(target, name, dtype, shape)) {
      parsed.copies.push_back({target.untyped_data(), source, target.size_bytes()});
    }
    return target.untyped_data();
  };
  const ffi::DataType dtype = operand(call, 3).element_type();
  const Shape slots{p.batch, p.kv_heads, p.capacity}, vectors = append(slots, {p.head_dim});
  const Shape counters{p.batch, p.kv_heads, kCacheCounters};
  p.format = cache_format(dtype);
  p.keys = aligned(static_cast<char*>(updated(3, 1, "keys", dtype, vectors)));
  p.values = aligned(static_cast<char*>(updated(4, 2, "values", dtype, vectors)));
  p.lengths = static_cast<int32_t*>(updated(7, 3, "the cache's lengths", ffi::S32, {p.batch}));
  p.counters = static_cast<uint32_t*>(updated(8, 4, "counters", ffi::S32, counters));
  if (p.format != CacheFormat::kInt8 && p.format != CacheFormat::kFp8) return;
  p.key_scales = static_cast<float*>(updated(5, 5, "key_scales", ffi::F32, slots));
  p.value_scales = static_cast<float*>(updated(6, 6, "value_scales", ffi::F32, slots));
}

void parse_options(const Call& call, CachedAttention& p) {
  if (const ffi::AnyBuffer lengths = operand(call, 9); lengths.element_count()) {
    p.new_lengths = data_of<int32_t>(lengths, "lengths", ffi::S32, {p.batch});
  }
  if (const ffi::AnyBuffer sinks = operand(call, 10); sinks.element_count()) {
    require_shape(sinks, "sinks", {p.kv_heads * p.group_heads});
    p.sinks = sinks.untyped_data(), p.sinks_dtype = float_dtype(sinks, "sinks");
  }
  if (const ffi::AnyBuffer cos = operand(call, 11); cos.element_count()) {
    const Shape table = shape_of(cos);
    require(table.size() == 2 && table[0] >= p.capacity && table[1] % 8 == 0 &&
                2 * table[1] <= p.head_dim,
            "cos and sin need a row for each position, of 8n angles that fit in half a head");
    p.cos = aligned(data_of<float>(cos, "cos", ffi::F32, table));
    p.sin = aligned(data_of<float>(operand(call, 12), "sin", ffi::F32, table));
    p.rotary_pairs = table[1];
  }
  const auto window = attribute<int64_t>(call, "window");
  require(window >= 0, "window must not be negative");
  p.window = window ? std::min<int64_t>(window, p.capacity) : p.capacity;
  p.scale = attribute<float>(call, "scale");
  p.softcap = attribute<float>(call, "softcap");
}

CachedCall cached_attention_of(const Call& call) {
  const Shape q = shape_of(operand(call, 0)), cache = shape_of(operand(call, 3));
  require(q.size() == 4 && cache.size() == 4, "q and the cache must have four axes");
  require(cache[1] > 0 && q[2] > 0 && q[2] % cache[1] == 0,
          "q's heads must be a multiple of the cache's");
  require(0 < q[3] && q[3] <= kLargestCachedHead && q[3] % 16 == 0,
          "the head dimension must be a multiple of 16, up to 256");
  const double rows = double(q[1]) * (q[2] / cache[1]);
  require(q[0] * rows * cache[1] <= kMaxExtent && cache[2] <= kMaxExtent,
          "there are too many tokens or heads");

  CachedCall parsed{};
  CachedAttention& p = parsed.problem;
  p.batch = q[0], p.tokens = q[1], p.head_dim = q[3];
  p.kv_heads = cache[1], p.group_heads = q[2] / cache[1], p.capacity = cache[2];
  p.dtype = float_dtype(operand(call, 0), "q");
  auto floats = [&](const ffi::AnyBuffer& buffer, const char* name, int64_t heads) {
    return aligned(
        data_of<void>(buffer, name, operand(call, 0).element_type(), {q[0], q[1], heads, q[3]}));
  };
  p.q = floats(operand(call, 0), "q", q[2]);
  p.k = floats(operand(call, 1), "k", p.kv_heads);
  p.v = floats(operand(call, 2), "v", p.kv_heads);
  p.out = floats(result(call), "the result", q[2]);
  parse_cache(call, parsed);
  parse_options(call, p);
  return parsed;
}

CachedCall for_gpu(const Call& call, const cuda::Device& device) {
  require(device.architecture >= 80, "attention over a cache needs sm_80 or later");
  CachedCall parsed = cached_attention_of(call);
  CachedAttention& p = parsed.problem;
  require(p.format != CacheFormat::kF32, "on a GPU the cache must not be float32");
  const double rows = double(p.tokens) * p.group_heads;
  require(
      rows <= kMaxRows && rows * p.kv_heads * p.group_heads <= kMaxExtent && p.kv_heads <= kMaxGrid,
      "there are too many tokens or heads");
  p.group_inverse = (1u << 31) / p.group_heads + 1;
  p.plan = cuda::cached::plan_cached_attention(p.tokens, p.kv_heads, p.group_heads, p.head_dim,
                                               p.capacity, p.window);
  const ffi::AnyBuffer workspace = result(call, p.key_scales ? 7 : 5);
  p.workspace = aligned(static_cast<float*>(workspace.untyped_data()));
  require(workspace.size_bytes() >= p.plan.head_bytes * p.batch * p.kv_heads,
          "the workspace is too small");
  return parsed;
}

}  // namespace

ffi::ErrorOr<CachedCall> parse_cached_attention(const Call& call) {
  return guarded([&] { return cached_attention_of(call); });
}

ffi::ErrorOr<CachedCall> parse_cached_attention(const Call& call, const cuda::Device& device) {
  return guarded([&] { return for_gpu(call, device); });
}

}  // namespace jaxq
