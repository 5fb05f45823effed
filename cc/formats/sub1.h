// sub1: QMoE's dictionary code. Each channel is a stream of 16-bit codes, and a code stands for a
// run of inputs whose weights are zero or one of the channel's two levels.
#pragma once

#include "portable.h"

namespace jaxq::sub1 {

constexpr int kEntries = 1 << 16;
constexpr int kMaxLength = 28, kMaxNonzeros = 3;

enum Symbol { kZero, kLow, kHigh };

// The build writes all of them, in order, to sub1_dictionary.inc.
struct Entry {
  uint32_t bits;  // A byte for each non-zero, in order of place, and then the length.

  // In inputs, always even.
  JAXQ_INLINE int length() const { return bits >> 24; }

  // Of non-zero `i`. An entry with fewer has kZero at place 0.
  JAXQ_INLINE int place(int i) const { return bits >> 8 * i & 31; }
  JAXQ_INLINE Symbol symbol(int i) const { return Symbol(bits >> (8 * i + 5) & 3); }
};

// The codes of a stack of matrices. A channel ends once it has covered K inputs, so any codes may
// follow it. Readers must ignore places from K on, which is all that a corrupt stream can produce.
struct Streams {
  const uint16_t* codes;  // [stack, length]
  const int32_t* starts;  // [stack, n]. Less the matrix's first, so that a slice stays valid.
  const float* lows;      // [stack, n]
  int32_t length;

  struct Range {
    const uint16_t* codes;
    int count;
  };

  // Always within the matrix's codes, whatever `starts` holds.
  JAXQ_INLINE Range channel(int64_t matrix, int n, int index) const {
    const int32_t* of_matrix = starts + matrix * n;
    auto start = [&](int i) {
      const uint32_t offset = i < n ? uint32_t(of_matrix[i]) - uint32_t(of_matrix[0]) : length;
      return offset < uint32_t(length) ? int(offset) : length;
    };
    const int begin = start(index), end = start(index + 1);
    return {codes + matrix * length + begin, end > begin ? end - begin : 0};
  }
};

}  // namespace jaxq::sub1
