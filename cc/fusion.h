// A validated call that does the work of several matmuls, and of the small operations around them.
#pragma once

#include "problem.h"

namespace jaxq {

constexpr int kMaxParts = 3;

enum class Gate : int32_t { kNone, kSilu, kGelu, kGeluTanh };

constexpr const char* kGateNames[] = {"none", "silu", "gelu", "gelu_tanh"};

// x / sqrt(mean(x^2) + epsilon) * (gain + gain_offset), for each token.
struct Norm {
  const void* gain;  // [k], or null if there is no norm.
  DType gain_dtype;
  float gain_offset, epsilon;
};

// Each part multiplies norm(x) by its own weights, and writes its own result. With a gate there are
// two parts and one result: gate(first) * second. A lone result may have a residual added to it.
//
// The parts share x, their activations, format and group size. Only a lone one without any of these
// steps may have a stack. A part may be a range of a matrix's channels: its n then counts those,
// and its n_tiles the whole matrix's.
//
// With `choices`, on a GPU, the parts are stacks of experts. Row r of the result is then that of
// token r / rows_per_token and expert choices[r], or zeros if there is no such expert. m counts
// the rows, and there is no norm.
struct FusedMatmul {
  int count;
  Gate gate;
  Norm norm;
  const void* residual;  // As the result, or null.
  DType residual_dtype;
  const int32_t* choices;  // [m], or null.
  int rows_per_token;
  Matmul parts[kMaxParts];
};

}  // namespace jaxq
