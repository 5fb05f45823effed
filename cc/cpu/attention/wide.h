// Attention for many rows, as in reading a prompt. Lanes are rows, so both products are outer
// products, and the softmax never looks across a vector.
#pragma once

#include "cpu/attention/vectors.h"

namespace jaxq::cpu::JAXQ_ISA {

class WideAttention {
 public:
  // It lives in the scratch memory.
  static void attend_tile(const Head& head, Span rows, void* scratch) {
    for (int first = rows.begin; first < rows.end; first += kRows) {
      static_cast<WideAttention*>(scratch)->attend(head, {first, min(first + kRows, rows.end)});
    }
  }

 private:
  // Three quarters of the registers accumulate.
  static constexpr int kVectors = kRegisters / 8, kRows = kVectors * kLanes, kAtOnce = 6;
  static constexpr int kRoundKeys = 8 * kAtOnce;  // Which share an update of the peaks.
  using ByRow = Floats[kVectors];

  void attend(const Head& head, Span rows) {
    const CachedAttention& p = *head.problem;
    start(head, rows);
    const Span keys = head.keys_of(rows);
    const Span seen_by_all{head.position(rows.end - 1) - p.window + 1,
                           head.position(rows.begin) + 1};
    for (int first = keys.begin; first < keys.end; first += kRoundKeys) {
      const Span round{first, min(first + kRoundKeys, keys.end)};
      find_logits(Cached::keys(head).read(round, round.size(), room_), round.size(), p.head_dim);
      if (p.softcap || round.begin < seen_by_all.begin || round.end > seen_by_all.end) {
        cap_and_mask(p, round);
      }
      weigh(round.size());
      add_values(Cached::values(head).read(round, round.size(), room_), round.size(), p.head_dim);
    }
    finish(head, rows);
  }

  // Lanes past the last row repeat its position, with a query of zeros.
  JAXQ_NOINLINE void start(const Head& head, Span rows) {
    const size_t bytes = sizeof(ByRow) * head.problem->head_dim;
    std::memset(sums_, 0, bytes);
    if (rows.size() < kRows) std::memset(queries_, 0, bytes);
    for (int i = 0; i < kRows; ++i) {
      const int row = min(rows.begin + i, rows.end - 1);
      if (i < rows.size()) read_query(head, row, reinterpret_cast<float*>(queries_) + i, kRows);
      positions_[i / kLanes][i % kLanes] = head.position(row);
      peaks_[i / kLanes][i % kLanes] = sink_of(head, row);
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats sinks = peaks_[v];
      peaks_[v] = max(sinks, broadcast(kLowest));
      totals_[v] = exp(sinks - peaks_[v]);
    }
  }

  JAXQ_NOINLINE void find_logits(const float* keys, int count, int dim) {
    for_each_pass<kAtOnce>(count, [&](int first, auto size) JAXQ_INLINED {
      Floats logits[size()][kVectors] = {};
      for (int i = 0; i < dim; ++i)
        add_outer_product(keys + first * dim + i, dim, queries_[i], logits);
      copy(logits, weights_ + first);
    });
  }

  JAXQ_NOINLINE void cap_and_mask(const CachedAttention& p, Span round) {
    for (int key = 0; key < round.size(); ++key) {
      for (int v = 0; v < kVectors; ++v) {
        const Words behind = Words(positions_[v] - (round.begin + key));
        Floats& logits = weights_[key][v];
        logits = behind < uint32_t(p.window) ? capped(p, logits) : broadcast(kUnseen);
      }
    }
  }

  JAXQ_NOINLINE void weigh(int count) {
    for (int v = 0; v < kVectors; ++v) {
      Floats peak = peaks_[v], total{};
      for (int key = 0; key < count; ++key) peak = max(peak, weights_[key][v]);
      for (int key = 0; key < count; ++key)
        total += weights_[key][v] = exp(weights_[key][v] - peak);
      decays_[v] = exp(peaks_[v] - peak);
      totals_[v] = totals_[v] * decays_[v] + total, peaks_[v] = peak;
    }
  }

  JAXQ_NOINLINE void add_values(const float* values, int count, int dim) {
    for_each_pass<kAtOnce>(dim, [&](int first, auto size) JAXQ_INLINED {
      Floats sums[size()][kVectors] = {};
      for (int key = 0; key < count; ++key) {
        add_outer_product(values + key * dim + first, 1, weights_[key], sums);
      }
      JAXQ_UNROLL
      for (int i = 0; i < decltype(size)::value; ++i) {
        JAXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums_[first + i][v] = multiply_add(sums_[first + i][v], decays_[v], sums[i][v]);
        }
      }
    });
  }

  JAXQ_NOINLINE void finish(const Head& head, Span rows) {
    const CachedAttention& p = *head.problem;
    for (int i = 0; i < p.head_dim; ++i) {
      for (int v = 0; v < kVectors; ++v) sums_[i][v] /= totals_[v];
    }
    for (int row = 0; row < rows.size(); ++row) {
      const int64_t first = head.row_index(rows.begin + row) * p.head_dim;
      const float* column = reinterpret_cast<const float*>(sums_) + row;
      for (int i = 0; i < p.head_dim; i += kLanes) {
        Floats dims;
        for (int lane = 0; lane < kLanes; ++lane) dims[lane] = column[(i + lane) * kRows];
        store_up_to(p.out, p.dtype, first + i, kLanes, dims);
      }
    }
  }

  template <int kCount>
  JAXQ_INLINE static void copy(const ByRow (&from)[kCount], ByRow* to) {
    JAXQ_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      to[i / kVectors][i % kVectors] = from[i / kVectors][i % kVectors];
    }
  }

  ByRow queries_[kLargestCachedHead], sums_[kLargestCachedHead], weights_[kRoundKeys];
  ByRow peaks_, totals_, decays_;
  Ints positions_[kVectors];
  float room_[kRoundKeys * kLargestCachedHead];
};

}  // namespace jaxq::cpu::JAXQ_ISA
