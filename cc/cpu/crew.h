// Shares a call's tasks between the calling thread and helpers from XLA's thread pool.
//
// Waking a thread takes longer than a small model's matmul. So a helper that has finished stays for
// a moment, and joins the next call without being woken.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxq::cpu {

struct Tasks {
  int64_t count;
  double work;  // Of them all, in multiply-adds or the time that those take.
  // How many neighbours a thread may take together, and should if that leaves the others enough.
  int most_at_once = 1, least_at_once = 1;
};

class Crew {
 public:
  using Schedule = std::function<void(void (*helper)())>;
  using Body = std::function<void(int64_t begin, int64_t end)>;

  Crew(int64_t threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  // How many threads this much work is worth, the caller's included.
  int workers_for(double work) const;

  // Returns when all tasks are done. It never waits for a helper to start, so a busy pool only
  // makes it slower. `body` may throw std::bad_alloc on any thread, and then so does this.
  void run(const Tasks& tasks, const Body& body) const;

 private:
  int64_t threads_;
  Schedule schedule_;
};

}  // namespace jaxq::cpu
