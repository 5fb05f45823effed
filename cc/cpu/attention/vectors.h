// Moves a head's vectors between float32 and the cache, and reads its queries.
#pragma once

#include "cpu/attention/kernels.h"
#include "cpu/functions.h"
#include "cpu/tokens.h"

namespace jaxq::cpu::JAXQ_ISA {

constexpr float kLowest = -__FLT_MAX__, kUnseen = -__builtin_inff();

JAXQ_INLINE bool has_scales(CacheFormat format) {
  return format == CacheFormat::kInt8 || format == CacheFormat::kFp8;
}

// e4m3 has no DType, and is as wide as int8.
JAXQ_INLINE DType stored_dtype(CacheFormat format) {
  return format == CacheFormat::kF32    ? DType::kF32
         : format == CacheFormat::kBF16 ? DType::kBF16
         : format == CacheFormat::kF16  ? DType::kF16
                                        : DType::kS8;
}

// A vector of q, k or v.
class NewVector {
 public:
  JAXQ_INLINE NewVector(const CachedAttention& p, const void* array, int64_t index) : p_(p) {
    for (int i = 0; i < p.head_dim; i += kLanes) {
      store(dims + i, load_up_to(array, p.dtype, index * p.head_dim + i, kLanes));
    }
  }

  JAXQ_INLINE NewVector& rotate(int position) {
    const int pairs = p_.rotary_pairs;
    for (int i = 0; i < pairs; i += kLanes) {
      auto read = [&](const float* array, int64_t first)
                      JAXQ_INLINED { return load_up_to(array, DType::kF32, first + i, pairs - i); };
      const Floats cos = read(p_.cos, int64_t{position} * pairs), first = read(dims, 0);
      const Floats sin = read(p_.sin, int64_t{position} * pairs), second = read(dims, pairs);
      store_up_to(dims, DType::kF32, i, pairs - i, first * cos - second * sin);
      store_up_to(dims, DType::kF32, pairs + i, pairs - i, second * cos + first * sin);
    }
    return *this;
  }

  JAXQ_INLINE void store_in(char* vectors, float* scales, int64_t slot) const {
    const DType dtype = stored_dtype(p_.format);
    if (has_scales(p_.format)) return quantize(vectors + slot * p_.head_dim, scales[slot]);
    for (int i = 0; i < p_.head_dim; i += kLanes) {
      store_up_to(vectors, dtype, slot * p_.head_dim + i, kLanes, load<Floats>(dims + i));
    }
  }

  alignas(kCacheLine) float dims[kLargestCachedHead];

 private:
  JAXQ_INLINE void quantize(char* bytes, float& scale) const {
    const bool is_fp8 = p_.format == CacheFormat::kFp8;
    const ActivationScale found(is_fp8 ? Activations::kFp8 : Activations::kInt8,
                                Peak().include(dims, p_.head_dim).magnitude());
    scale = found.scale;
    for (int i = 0; i < p_.head_dim; i += kLanes) {
      const Floats steps = load<Floats>(dims + i) * found.multiplier;
      store(bytes + i, is_fp8 ? to_e4m3(steps) : narrow<int8_t>(round_to_int16(steps)));
    }
  }

  const CachedAttention& p_;
};

inline void append_tokens(const Head& head, Span tokens) {
  const CachedAttention& p = *head.problem;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const int position = head.old_length + token;
    const int64_t index = head.token_index(token), slot = head.slot(position);
    NewVector(p, p.k, index).rotate(position).store_in(p.keys, p.key_scales, slot);
    NewVector(p, p.v, index).store_in(p.values, p.value_scales, slot);
  }
}

// A row's query, rotated and times the scale, in dims[::stride].
JAXQ_NOINLINE inline void read_query(const Head& head, int row, float* dims, int stride) {
  const CachedAttention& p = *head.problem;
  NewVector query(p, p.q, head.row_index(row));
  query.rotate(head.position(row));
  for (int i = 0; i < p.head_dim; ++i) dims[i * stride] = query.dims[i] * p.scale;
}

// The logit that a row's softmax has beside those of its keys.
JAXQ_INLINE float sink_of(const Head& head, int row) {
  const CachedAttention& p = *head.problem;
  const int index = head.kv_head * p.group_heads + row % p.group_heads;
  return p.sinks ? load_up_to(p.sinks, p.sinks_dtype, index, 1)[0] : kUnseen;
}

JAXQ_INLINE Floats capped(const CachedAttention& p, Floats logits) {
  return p.softcap ? p.softcap * tanh(logits / p.softcap) : logits;
}

// A head's keys, or its values.
class Cached {
 public:
  JAXQ_INLINE static Cached keys(const Head& head) {
    return {head, head.problem->keys, head.problem->key_scales};
  }

  JAXQ_INLINE static Cached values(const Head& head) {
    return {head, head.problem->values, head.problem->value_scales};
  }

  // Those at some positions and then zeros, as [count][head_dim]. `room` is for any conversion.
  JAXQ_NOINLINE const float* read(Span positions, int count, float* __restrict room) const {
    const int dim = p_.head_dim;
    const DType dtype = stored_dtype(p_.format);
    const int64_t first = first_slot_ + positions.begin;
    const char* from = vectors_ + first * dim * size_of(dtype);
    if (dtype == DType::kF32 && positions.size() == count) {
      return reinterpret_cast<const float*>(from);
    }
    auto convert = [&](auto load_at) JAXQ_INLINED {
      for (int key = 0, i = 0; key < positions.size(); ++key) {
        const float scale = scales_ ? scales_[first + key] : 1;
        for (const int end = i + dim; i < end; i += kLanes) store(room + i, load_at(i) * scale);
      }
    };
    if (p_.format == CacheFormat::kFp8) {
      convert([=](int i) { return from_e4m3(load<UnsignedBytes>(from + i)); });
    } else {
      visit_dtype(dtype, [&](auto type) {
        convert([=](int i) { return load_floats(from + i * size_of(type()), type()); });
      });
    }
    std::memset(room + positions.size() * dim, 0, sizeof(float) * (count - positions.size()) * dim);
    return room;
  }

  JAXQ_INLINE void prefetch(Span positions) const {
    const int64_t bytes = p_.head_dim * size_of(stored_dtype(p_.format));
    const char* from = vectors_ + (first_slot_ + positions.begin) * bytes;
    for (int i = 0; i < positions.size() * bytes; i += kCacheLine) __builtin_prefetch(from + i);
  }

 private:
  JAXQ_INLINE Cached(const Head& head, const char* vectors, const float* scales)
      : p_(*head.problem), vectors_(vectors), scales_(scales), first_slot_(head.slot(0)) {}

  const CachedAttention& p_;
  const char* vectors_;
  const float* scales_;
  const int64_t first_slot_;
};

}  // namespace jaxq::cpu::JAXQ_ISA
