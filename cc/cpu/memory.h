// Working memory, aligned to cache lines and not initialized.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "cpu/kernels.h"

namespace jaxq::cpu {

class Memory {
 public:
  // At least this many bytes, which need not hold what they held before. Throws std::bad_alloc.
  char* reserve(size_t bytes) {
    if (bytes > size_) {
      bytes_.reset(static_cast<char*>(operator new(bytes, kAlignment)));
      size_ = bytes;
    }
    return bytes_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};

  struct Free {
    void operator()(char* bytes) const { operator delete(bytes, kAlignment); }
  };

  std::unique_ptr<char, Free> bytes_;
  size_t size_ = 0;
};

// A kernel's own. A thread keeps it from call to call, so that it stays in that thread's caches.
inline char* thread_scratch(size_t bytes) {
  thread_local Memory memory;
  return memory.reserve(bytes);
}

// What a call's threads share. A little is kept for the next call, and more is freed with this.
class SharedMemory {
 public:
  char* reserve(size_t bytes) {
    constexpr size_t kKeptBytes = 1 << 20;
    thread_local Memory kept;
    return (bytes <= kKeptBytes ? kept : own_).reserve(bytes);
  }

 private:
  Memory own_;
};

}  // namespace jaxq::cpu
