// The shape of a buffer. A small model's call checks dozens in a few microseconds, so it never
// allocates.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace jaxq {

class Shape {
 public:
  Shape(std::initializer_list<int64_t> axes = {}) { append(axes.begin(), axes.end()); }
  Shape(const int64_t* begin, const int64_t* end) { append(begin, end); }
  Shape(const Shape& other) { append(other.begin(), other.end()); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const int64_t* begin() const { return axes_; }
  const int64_t* end() const { return axes_ + size_; }
  int64_t operator[](size_t axis) const { return axes_[axis]; }
  int64_t back() const { return axes_[size_ - 1]; }

  void pop_back() { --size_; }

  void append(const int64_t* begin, const int64_t* end) {
    if (size_ + (end - begin) > kMaxRank) throw std::invalid_argument("an array has too many axes");
    while (begin != end) axes_[size_++] = *begin++;
  }

  bool operator==(const Shape& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  static constexpr size_t kMaxRank = 72;  // NumPy's 64, and those that weights and caches add.

  size_t size_ = 0;
  int64_t axes_[kMaxRank];
};

}  // namespace jaxq
