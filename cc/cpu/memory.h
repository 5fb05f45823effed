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

  // A thread keeps this from call to call, so it stays in that thread's caches. Ask for little.
  static Memory& of_this_thread() {
    thread_local Memory memory;
    return memory;
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};

  struct Free {
    void operator()(char* bytes) const { operator delete(bytes, kAlignment); }
  };

  std::unique_ptr<char, Free> bytes_;
  size_t size_ = 0;
};

}  // namespace jaxq::cpu
