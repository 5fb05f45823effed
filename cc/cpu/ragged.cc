#include "cpu/ragged.h"

#include <algorithm>
#include <cstring>

namespace jaxq::cpu {

std::vector<Band> cut_into_bands(const Matmul& matmul, int max_tokens) {
  std::vector<Band> bands;
  int64_t row = 0;
  auto add_group = [&](int64_t matrix, int64_t size) {
    const int64_t end = row + std::clamp<int64_t>(size, 0, matmul.m - row);
    while (row < end) {
      bands.push_back({matrix, row, even_part(end - row, max_tokens)});
      row += bands.back().tokens;
    }
  };
  for (int64_t matrix = 0; matrix < matmul.weights.stack; ++matrix) {
    add_group(matrix, matmul.group_sizes[matrix]);
  }
  add_group(kNoMatrix, matmul.m);
  return bands;
}

void write_zeros(const Operands& operands) {
  const int size = size_of(operands.matmul.out_dtype);
  char* out = static_cast<char*>(operands.matmul.out);
  for (int token = 0; token < operands.block.tokens; ++token) {
    std::memset(out + operands.out_index(token, 0) * size, 0, operands.block.channels * size);
  }
}

}  // namespace jaxq::cpu
