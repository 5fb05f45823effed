// Cuts a call into blocks that any number of threads can work through without waiting.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

#include "cpu/kernels.h"

namespace jaxq::cpu {

// Which kernel a matmul takes, and why.
struct Description {
  std::string kernel, reason;
};

Description describe_matmul(int64_t m, Activations activations, bool is_sub1);

// How the [stack, m, n] outputs are cut into blocks of at most `tokens` by `channels`.
struct Grid {
  int64_t stack, m;
  int32_t n;
  int32_t tokens, channels;

  int64_t size() const { return stack * ceil_div(m, tokens) * ceil_div(n, channels); }
  Block operator[](int64_t index) const;
};

class Job {
 public:
  // These allocate all the memory that the job needs. They throw std::bad_alloc, or
  // std::invalid_argument for a call that the CPU does not serve.
  Job(const Matmul& matmul, int64_t threads);
  Job(const Dequantize& dequantize, int64_t threads);

  // How many threads are worth waking, the caller's included. At least one.
  int workers() const { return workers_; }

  // Runs blocks until none is left to start. Each `worker` below workers() may call it once.
  // Returns true to the one that completes the job: a worker that comes late touches no buffer,
  // so nobody has to wait for it.
  bool work(int worker);

 private:
  void plan_dense(const Matmul& matmul, int64_t threads);
  void plan_ragged(const Matmul& matmul, int64_t threads);

  int workers_;
  Grid grid_;
  std::function<void(const Block&, int worker)> run_;
  std::atomic<int64_t> started_{0}, finished_{0};
};

}  // namespace jaxq::cpu
