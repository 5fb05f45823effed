// What each width of vectors offers for attention over a cache.
//
// The query heads that share a head of keys, over all new tokens, are that head's rows. Row r is
// of token r / group_heads.
#pragma once

#include <cstdint>

#include "cache.h"

namespace jaxq::cpu {

// Up to this many rows, a vector's lanes are dimensions. With more they are rows, a tile at a time.
constexpr int kMaxNarrowRows = 16, kTileRows = 64;

struct Span {
  int begin, end;

  JAXQ_INLINE int size() const { return end - begin; }
};

// One head of keys in one row of the batch.
struct Head {
  const CachedAttention* problem;
  int batch_row, kv_head;
  int old_length, new_tokens;

  JAXQ_INLINE int rows() const { return new_tokens * problem->group_heads; }
  JAXQ_INLINE int position(int row) const { return old_length + row / problem->group_heads; }

  // Those that any of the rows sees.
  JAXQ_INLINE Span keys_of(Span rows) const {
    const int first = position(rows.begin) - problem->window + 1;
    return {first < 0 ? 0 : first, position(rows.end - 1) + 1};
  }

  // These count vectors: in k and v; in q and the result; and in the cache.
  JAXQ_INLINE int64_t token_index(int token) const {
    return (int64_t{batch_row} * problem->tokens + token) * problem->kv_heads + kv_head;
  }
  JAXQ_INLINE int64_t row_index(int row) const {
    const int group = problem->group_heads;
    return token_index(row / group) * group + row % group;
  }
  JAXQ_INLINE int64_t slot(int position) const {
    return (int64_t{batch_row} * problem->kv_heads + kv_head) * problem->capacity + position;
  }
};

// A row's softmax over some of its keys, still to be divided by its total.
struct alignas(64) Record {
  float sums[kLargestCachedHead];  // Of exp(logit - peak) * value.
  float peak, total;
};

struct AttentionKernels {
  void (*append)(const Head&, Span tokens);

  // For few rows: each part of the keys gives records [rows], and then those [parts][rows] merge.
  void (*attend_to_part)(const Head&, Span keys, Record* records, void* scratch);
  void (*merge)(const Head&, const Record* records, int parts);

  // For up to kTileRows of many.
  void (*attend_tile)(const Head&, Span rows, void* scratch);

  int scratch_bytes;
};

}  // namespace jaxq::cpu
