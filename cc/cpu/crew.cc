#include "cpu/crew.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#include "cpu/kernels.h"

namespace jaxq::cpu {
namespace {

// Handing tasks to a helper takes about as long as this many multiply-adds.
constexpr double kWorkPerWorker = 1 << 18;

// Longer than the gaps between a model's calls. XLA's own tasks may have to wait this long.
constexpr std::chrono::microseconds kLinger{100};

// Spins, and now and then lets other threads have the core. Doing that takes a microsecond.
class Waiter {
 public:
  // Returns whether it has just given way.
  bool wait() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
    if (++spins_ % 256) return false;
    std::this_thread::yield();
    return true;
  }

 private:
  unsigned spins_ = 0;
};

class Job {
 public:
  Job(const Tasks& tasks, int workers, const Crew::Body& body)
      : tasks_(tasks), workers_(workers), body_(body) {}

  // Each turn takes a fair share of what is left. Long runs read memory well, and the short ones at
  // the end make up for a thread that is late.
  void work() noexcept {
    const auto least = std::min<int64_t>(tasks_.least_at_once, ceil_div(tasks_.count, workers_));
    for (int64_t begin = next_; begin < tasks_.count;) {
      const int64_t left = tasks_.count - begin;
      const int64_t share = std::min(left, std::max(least, ceil_div(left, workers_)));
      const int64_t end = begin + std::min<int64_t>(share, tasks_.most_at_once);
      if (!next_.compare_exchange_weak(begin, end)) continue;
      try {
        body_(begin, end);
      } catch (const std::bad_alloc&) {
        lacks_memory_ = true;
      }
      begin = next_;
    }
  }

  bool lacks_memory() const { return lacks_memory_; }

 private:
  const Tasks tasks_;
  const int workers_;
  const Crew::Body& body_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> lacks_memory_{false};
};

// Where helpers find a job. It outlives the job, so a helper may look at it at any time.
class alignas(kCacheLine) Notice {
 public:
  bool try_to_post(Job& job, int seats) {
    Job* none = nullptr;
    if (!job_.compare_exchange_strong(none, &job)) return false;
    seats_ = seats;
    return true;
  }

  bool is_open() const { return seats_ > 0; }

  void join() {
    ++visitors_;
    if (seats_-- > 0) job_.load()->work();
    --visitors_;
  }

  // Returns when no helper can touch the job any more.
  void take_down() {
    seats_ = 0;
    for (Waiter waiter; visitors_ > 0;) waiter.wait();
    job_ = nullptr;
  }

 private:
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> seats_{0}, visitors_{0};
};

// XLA runs independent calls at once. With more than these, the threads are busy enough.
Notice notices[16];
std::atomic<int> helpers{0};  // At work, lingering, or in the pool's queue.

Notice* find_open_notice() {
  const auto open = std::find_if(std::begin(notices), std::end(notices),
                                 [](const Notice& notice) { return notice.is_open(); });
  return open == std::end(notices) ? nullptr : open;
}

// Null if none is posted for a while.
Notice* linger() {
  const auto deadline = std::chrono::steady_clock::now() + kLinger;
  for (Waiter waiter;;) {
    if (Notice* notice = find_open_notice()) return notice;
    if (waiter.wait() && std::chrono::steady_clock::now() > deadline) return nullptr;
  }
}

void help() {
  while (true) {
    while (Notice* notice = linger()) notice->join();
    --helpers;
    // A call that was posted just now has counted on this helper.
    if (!find_open_notice()) return;
    ++helpers;
  }
}

Notice* post(Job& job, int seats) {
  for (Notice& notice : notices) {
    if (notice.try_to_post(job, seats)) return &notice;
  }
  return nullptr;
}

void recruit(int wanted, const Crew::Schedule& schedule) noexcept {
  for (int missing = wanted - helpers; missing > 0; --missing) {
    ++helpers;
    try {
      schedule(help);
    } catch (const std::bad_alloc&) {
      --helpers;
    }
  }
}

}  // namespace

int Crew::workers_for(double work) const {
  return int(std::max(1.0, std::min(double(threads_), work / kWorkPerWorker)));
}

void Crew::run(const Tasks& tasks, const Body& body) const {
  const int workers = int(std::clamp<int64_t>(tasks.count, 1, workers_for(tasks.work)));
  Job job(tasks, workers, body);
  Notice* notice = workers > 1 ? post(job, workers - 1) : nullptr;
  if (notice) recruit(workers - 1, schedule_);
  job.work();
  if (notice) notice->take_down();
  if (job.lacks_memory()) throw std::bad_alloc();
}

}  // namespace jaxq::cpu
