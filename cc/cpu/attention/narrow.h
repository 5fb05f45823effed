// Attention for few rows, as in decoding. A vector holds dimensions, or the logits of kLanes keys.
#pragma once

#include "cpu/attention/vectors.h"

namespace jaxq::cpu::JAXQ_ISA {

class NarrowAttention {
 public:
  // It lives in the scratch memory.
  static void attend_to_part(const Head& head, Span keys, Record* records, void* scratch) {
    auto& self = *static_cast<NarrowAttention*>(scratch);
    Cached::keys(head).prefetch({keys.begin, min(keys.begin + kRoundKeys, keys.end)});
    for (int row = 0; row < head.rows(); ++row) {
      read_query(head, row, self.queries_[row], 1);
      std::memset(records[row].sums, 0, sizeof(float) * head.problem->head_dim);
      records[row].peak = kLowest, records[row].total = 0;
    }
    for (int first = keys.begin; first < keys.end; first += kRoundKeys) {
      const Span round{first, min(first + kRoundKeys, keys.end)};
      self.find_logits(head, round);
      for (int row = 0; row < head.rows(); ++row) self.weigh(head, row, round, records[row]);
      self.add_values(head, round, keys.end, records);
    }
  }

  static void merge(const Head& head, const Record* records, int parts) {
    const CachedAttention& p = *head.problem;
    for (int row = 0, rows = head.rows(); row < rows; ++row) {
      const float sink = sink_of(head, row);
      float peak = sink;
      for (int part = 0; part < parts; ++part) peak = max(peak, records[part * rows + row].peak);
      Floats total = exp(broadcast(sink - peak)), sums[kLargestCachedHead / kLanes];
      std::memset(sums, 0, sizeof(float) * p.head_dim);
      for (int part = 0; part < parts; ++part) {
        const Record& record = records[part * rows + row];
        const Floats decay = exp(broadcast(record.peak - peak));
        total += decay * record.total;
        for (int i = 0; i < p.head_dim; i += kLanes) {
          sums[i / kLanes] += decay * load<Floats>(record.sums + i);
        }
      }
      for (int i = 0; i < p.head_dim; i += kLanes) {
        const int64_t at = head.row_index(row) * p.head_dim + i;
        store_up_to(p.out, p.dtype, at, kLanes, sums[i / kLanes] / total);
      }
    }
  }

 private:
  static constexpr int kRoundKeys = 64;  // Which share an update of the peaks.

  template <size_t... kLane>
  JAXQ_INLINE static Ints lane_numbers(std::index_sequence<kLane...>) {
    return Ints{kLane...};
  }

  JAXQ_NOINLINE void find_logits(const Head& head, Span round) {
    const CachedAttention& p = *head.problem;
    const int dim = p.head_dim;
    for (int first = round.begin; first < round.end; first += kLanes) {
      const Span own{first, min(first + kLanes, round.end)};
      Cached::values(head).prefetch(own);
      const float* keys = Cached::keys(head).read(own, kLanes, room_);
      const Ints positions = first + lane_numbers(kEachLane);
      for (int row = 0; row < head.rows(); ++row) {
        Floats products[kLanes] = {};
        for (int i = 0; i < dim; i += kLanes) {
          const Floats query = load<Floats>(queries_[row] + i);
          const float* key = keys + i;
          JAXQ_UNROLL
          for (int lane = 0; lane < kLanes; ++lane, key = opaque(key + dim)) {
            products[lane] = multiply_add(query, load<Floats>(key), products[lane]);
          }
        }
        const Floats logits = fold_each(products, [](Floats a, Floats b) { return a + b; });
        const Ints behind = head.position(row) - positions;
        const Ints is_seen = (behind >= 0) & (behind < p.window) & (positions < round.end);
        store(weights_[row] + first - round.begin,
              is_seen ? capped(p, logits) : broadcast(kUnseen));
      }
    }
  }

  // Turns a row's logits into weights, and brings its record to their peak.
  JAXQ_INLINE void weigh(const Head& head, int row, Span round, Record& record) {
    float* weights = weights_[row];
    Floats peak = broadcast(record.peak), total{};
    for (int i = 0; i < round.size(); i += kLanes) peak = max(peak, load<Floats>(weights + i));
    peak = fold(peak, [](Floats a, Floats b) { return max(a, b); });
    for (int i = 0; i < round.size(); i += kLanes) {
      const Floats weight = exp(load<Floats>(weights + i) - peak);
      store(weights + i, weight);
      total += weight;
    }
    const Floats decay = exp(record.peak - peak);
    for (int i = 0; i < head.problem->head_dim; i += kLanes) {
      store(record.sums + i, load<Floats>(record.sums + i) * decay);
    }
    total = fold(total, [](Floats a, Floats b) { return a + b; });
    record.total = record.total * decay[0] + total[0], record.peak = peak[0];
  }

  JAXQ_NOINLINE void add_values(const Head& head, Span round, int end, Record* records) {
    const int dim = head.problem->head_dim;
    for (int first = round.begin; first < round.end; first += kLanes) {
      Cached::keys(head).prefetch({first + kRoundKeys, min(first + kRoundKeys + kLanes, end)});
      const Span own{first, min(first + kLanes, round.end)};
      const float* values = Cached::values(head).read(own, kLanes, room_);
      for (int row = 0; row < head.rows(); ++row) {
        const float* weights = weights_[row] + first - round.begin;
        for (int i = 0; i < dim; i += kLanes) {
          Floats chains[2] = {load<Floats>(records[row].sums + i), {}};
          const float* value = values + i;
          JAXQ_UNROLL
          for (int key = 0; key < kLanes; ++key, value = opaque(value + dim)) {
            add_product(chains[key % 2], broadcast(weights[key]), load<Floats>(value));
          }
          store(records[row].sums + i, chains[0] + chains[1]);
        }
      }
    }
  }

  float queries_[kMaxNarrowRows][kLargestCachedHead];
  float weights_[kMaxNarrowRows][kRoundKeys];
  float room_[kLanes * kLargestCachedHead];
};

}  // namespace jaxq::cpu::JAXQ_ISA
