// A head is cut by its own length alone, so its bits depend on neither the batch nor the threads.
#include "cpu/attention/job.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/attention/kernels.h"
#include "cpu/isa.h"
#include "cpu/memory.h"

namespace jaxq::cpu {
namespace {

constexpr int kLeastPart = 256, kMostParts = 16;  // Of a head's keys.
constexpr int kAppendedAtOnce = 64;
constexpr int kReadCost = 16, kAppendCost = 64;  // Of a dimension, in a matmul's multiply-adds.

struct Task {
  const Head* head;
  Span span;
  int64_t first_record = 0;
};

// Writes what padding and rows that overflow give, and returns the heads that have work.
std::vector<Head> open_heads(const CachedAttention& p) {
  const size_t token_bytes = size_t(p.kv_heads) * p.group_heads * p.head_dim * size_of(p.dtype);
  std::vector<Head> heads;
  for (int row = 0; row < p.batch; ++row) {
    const int old_length = p.lengths[row];
    const int count = p.new_lengths ? std::clamp(p.new_lengths[row], 0, p.tokens) : p.tokens;
    p.lengths[row] = int32_t(uint32_t(old_length) + count);
    char* out = static_cast<char*>(p.out) + row * token_bytes * p.tokens;
    if (old_length < 0 || old_length > p.capacity - count) {
      std::memset(out, 0xff, token_bytes * p.tokens);  // NaN, in every type.
      continue;
    }
    std::memset(out + token_bytes * count, 0, token_bytes * (p.tokens - count));
    for (int head = 0; count > 0 && head < p.kv_heads; ++head) {
      heads.push_back({&p, row, head, old_length, count});
    }
  }
  return heads;
}

class AttentionJob {
 public:
  AttentionJob(const CachedAttention& problem, const Crew& crew)
      : problem_(problem),
        crew_(crew),
        kernels_(*active_isa().kernels.attention),
        heads_(open_heads(problem)) {}

  void run() {
    append();
    int64_t{problem_.tokens} * problem_.group_heads <= kMaxNarrowRows ? attend_in_parts()
                                                                      : attend_in_tiles();
  }

 private:
  void append() {
    for (const Head& head : heads_) {
      cut(head, {0, head.new_tokens}, kAppendedAtOnce);
      work_ += double(kAppendCost) * head.new_tokens;
    }
    run_tasks([&](const Task& task) { kernels_.append(*task.head, task.span); });
  }

  void attend_in_tiles() {
    for (const Head& head : heads_) {
      cut(head, {0, head.rows()}, kTileRows);
      work_ += work_of(head);
    }
    // A head's later rows see more keys, and threads end together if the short tasks come last.
    std::reverse(tasks_.begin(), tasks_.end());
    run_tasks([&](const Task& task) { kernels_.attend_tile(*task.head, task.span, scratch()); });
  }

  void attend_in_parts() {
    std::vector<Task> merges;
    int64_t count = 0;
    for (const Head& head : heads_) {
      const Span keys = head.keys_of({0, head.rows()});
      const int parts = cut(head, keys, std::max(kLeastPart, ceil_div(keys.size(), kMostParts)));
      merges.push_back({&head, {0, parts}, count});
      for (auto task = tasks_.end() - parts; task != tasks_.end(); ++task, count += head.rows()) {
        task->first_record = count;
      }
      work_ += work_of(head);
    }
    SharedMemory memory;
    auto* records = reinterpret_cast<Record*>(memory.reserve(sizeof(Record) * count));
    run_tasks([&](const Task& task) {
      kernels_.attend_to_part(*task.head, task.span, records + task.first_record, scratch());
    });
    tasks_ = std::move(merges), work_ = double(kReadCost) * count;
    run_tasks([&](const Task& task) {
      kernels_.merge(*task.head, records + task.first_record, task.span.size());
    });
  }

  static double work_of(const Head& head) {
    return 2.0 * head.keys_of({0, head.rows()}).size() * (2 * head.rows() + kReadCost);
  }

  // Adds a task for each piece, and returns their number.
  int cut(const Head& head, Span whole, int size) {
    for (int begin = whole.begin; begin < whole.end; begin += size) {
      tasks_.push_back({&head, {begin, std::min(begin + size, whole.end)}});
    }
    return ceil_div(whole.size(), size);
  }

  template <class Body>
  void run_tasks(Body body) {
    crew_.run({int64_t(tasks_.size()), work_ * problem_.head_dim},
              [&](int64_t task, int64_t) { body(tasks_[task]); });
    tasks_.clear(), work_ = 0;
  }

  void* scratch() const { return thread_scratch(kernels_.scratch_bytes); }

  const CachedAttention& problem_;
  const Crew& crew_;
  const AttentionKernels& kernels_;
  const std::vector<Head> heads_;
  std::vector<Task> tasks_;
  double work_ = 0;  // Of the tasks, for each dimension.
};

}  // namespace

void run(const CachedAttention& problem, const Crew& crew) { AttentionJob(problem, crew).run(); }

}  // namespace jaxq::cpu
