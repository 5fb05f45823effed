// Chooses a matmul's kernel.
#pragma once

#include <cstdint>
#include <string>

#include "cpu/kernels.h"

namespace jaxq::cpu {

// All that the choice depends on, apart from the number of tokens.
struct Traits {
  FormatId format;
  bool fits_bytes, has_zeros;
  DType x_dtype;
  Activations activations;
};

Traits traits_of(const FusedMatmul& call);

struct Plan {
  const MatmulKernel& kernel;
  const char *name, *reason;
};

// `tokens` counts those that meet one matrix.
Plan plan_matmul(const Traits& traits, int64_t tokens);

// The kernel's name with its instructions, as in "integer GEMM (avx2, pmaddubsw)".
std::string describe(const Plan& plan);

}  // namespace jaxq::cpu
