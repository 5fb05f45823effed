#include "cpu/sub1_codec.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace jaxq::cpu {

const sub1::Entry kSub1Dictionary[sub1::kEntries] = {
#include "sub1_dictionary.inc"
};

namespace {

constexpr int kPairs = 9;  // Symbols a and b make the pair a + 3b.

// The greedy match as a state machine. A state is the entry that has matched so far.
struct Matcher {
  using Steps = std::array<uint16_t, kPairs>;

  Steps single{};           // The entries of one pair.
  std::vector<Steps> next;  // The entry that is a pair longer, or else that pair's single.

  Matcher() {
    std::unordered_map<uint32_t, uint16_t> code_of;
    for (int code = 0; code < sub1::kEntries; ++code) {
      code_of[kSub1Dictionary[code].bits] = code;
      const auto [rest, pair] = split_last_pair(kSub1Dictionary[code]);
      if (rest.length() == 0) single[pair] = code;
    }
    next.assign(sub1::kEntries, single);
    for (int code = 0; code < sub1::kEntries; ++code) {
      const auto [rest, pair] = split_last_pair(kSub1Dictionary[code]);
      if (rest.length() > 0) next[code_of.at(rest.bits)][pair] = code;
    }
  }

  static std::pair<sub1::Entry, int> split_last_pair(sub1::Entry entry) {
    const int length = entry.length() - 2;
    uint32_t bits = length << 24;
    int pair = 0;
    for (int i = 0; i < sub1::kMaxNonzeros; ++i) {
      if (entry.place(i) < length) {
        bits |= entry.bits & 0xffu << 8 * i;
      } else {
        pair += entry.symbol(i) * (entry.place(i) == length ? 1 : 3);
      }
    }
    return {{bits}, pair};
  }

  // Returns how many codes it wrote: at most one for each pair, of which there must be some.
  // The end of an entry cannot be predicted, so it is found without a branch.
  size_t match(const std::vector<uint8_t>& pairs, uint16_t* codes) const {
    size_t count = 0;
    uint16_t state = single[pairs[0]];
    for (size_t i = 1; i < pairs.size(); ++i) {
      codes[count] = state;
      state = next[state][pairs[i]];
      count += state == single[pairs[i]];
    }
    codes[count] = state;
    return count + 1;
  }
};

// An odd row gets one more zero. Returns the largest symbol.
uint8_t pair_up(const uint8_t* symbols, size_t k, uint8_t* pairs) {
  uint8_t largest = 0;
  for (size_t i = 0; i < k / 2; ++i) {
    const uint8_t a = symbols[2 * i], b = symbols[2 * i + 1];
    largest = std::max(largest, std::max(a, b));
    pairs[i] = a + 3 * b;
  }
  if (k % 2) largest = std::max(largest, pairs[k / 2] = symbols[k - 1]);
  return largest;
}

}  // namespace

Sub1Stream encode_sub1(const uint8_t* symbols, size_t n, size_t k) {
  static const Matcher matcher;
  Sub1Stream stream{{}, std::vector<int32_t>(n + 1)};
  if (k == 0) return stream;
  std::vector<uint8_t> pairs(ceil_div(k, 2));
  std::vector<uint16_t> codes(pairs.size());
  for (size_t row = 0; row < n; ++row) {
    if (const int largest = pair_up(symbols + row * k, k, pairs.data()); largest > sub1::kHigh) {
      throw std::invalid_argument("sub1's symbols must be 0, 1 or 2, but row " +
                                  std::to_string(row) + " holds " + std::to_string(largest));
    }
    const size_t count = matcher.match(pairs, codes.data());
    if (stream.codes.size() + count > INT32_MAX) {
      throw std::invalid_argument("a sub1 matrix cannot have more than 2^31 - 1 codes");
    }
    stream.codes.insert(stream.codes.end(), codes.data(), codes.data() + count);
    stream.offsets[row + 1] = int32_t(stream.codes.size());
  }
  return stream;
}

void dequantize_sub1(const Operands& operands, float* out) {
  const Weights& w = operands.weights;
  for (int channel = 0; channel < operands.block.channels; ++channel) {
    const int64_t row = operands.channel_index(channel);
    const float low = w.streams.lows[row], high = w.channel_scales[row];
    float* weights = out + row * w.k;
    std::fill_n(weights, w.k, 0.0f);
    const auto [codes, count] = operands.stream(channel);
    for (int i = 0, input = 0; i < count && input < w.k; ++i) {
      const sub1::Entry entry = kSub1Dictionary[codes[i]];
      for (int j = 0; j < sub1::kMaxNonzeros && entry.symbol(j) != sub1::kZero; ++j) {
        const int k = input + entry.place(j);
        if (k < w.k) weights[k] = entry.symbol(j) == sub1::kLow ? low : high;
      }
      input += entry.length();
    }
  }
}

}  // namespace jaxq::cpu
