// Finds the rows of x that each matrix meets, in a stack or in a ragged call.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace jaxq::cpu {

// Neighbouring rows that meet the same matrix.
struct Band {
  int64_t matrix;
  int64_t matrix_tokens;  // In all of that matrix's bands.
  int64_t first_row;
  int32_t tokens;
};

// A band has 1 to `max_tokens` rows. They follow each other from row 0
// on, and leave out only those after a ragged call's last group.
std::vector<Band> cut_into_bands(const Matmul& matmul, int max_tokens);

}  // namespace jaxq::cpu
