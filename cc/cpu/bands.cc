#include "cpu/bands.h"

#include <algorithm>

namespace jaxq::cpu {

std::vector<Band> cut_into_bands(const Matmul& matmul, int max_tokens) {
  std::vector<Band> bands;
  int64_t row = 0;
  for (int64_t matrix = 0; matrix < matmul.weights.stack; ++matrix) {
    const int64_t size = matmul.group_sizes
                             ? std::clamp<int64_t>(matmul.group_sizes[matrix], 0, matmul.m - row)
                             : matmul.m;
    for (int64_t left = size; left > 0;) {
      const auto tokens = int32_t(ceil_div(left, ceil_div(left, max_tokens)));
      bands.push_back({matrix, size, row, tokens});
      row += tokens, left -= tokens;
    }
  }
  return bands;
}

}  // namespace jaxq::cpu
