// Finds the rows that each matrix of a ragged call meets.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace jaxq::cpu {

constexpr int64_t kNoMatrix = -1;  // Of the rows after the last group.

// Neighbouring rows of x that meet the same matrix.
struct Band {
  int64_t matrix, first_token;
  int32_t tokens;
};

// Every row is in one band, and a band has 1 to `max_tokens` rows.
std::vector<Band> cut_into_bands(const Matmul& matmul, int max_tokens);

void write_zeros(const Operands& operands);

}  // namespace jaxq::cpu
