// Chooses a kernel and its geometry. Pure host code, so it is tested without a GPU.
#pragma once

#include <string>

#include "problem.h"

namespace jaxq::cuda {

constexpr int kMaxDecodeTokens = 16;

// All that the choice may depend on.
struct PlanKey {
  FormatId format;
  int64_t m;
  int n, k;
  int architecture;  // Compute capability times ten.
};

enum class Kernel { kDecode, kDequantize };

// A row is one tile of channels over all of K. Its tiles are dealt in turn to `slices` warps,
// which are spread over the blocks of a cluster.
struct DecodeGeometry {
  int slices;  // Fixes the order of summation, so it never depends on M.
  int cluster;
  int rows;  // Per cluster.
};

struct Plan {
  Kernel kernel;
  DecodeGeometry decode;
};

Plan plan_matmul(const PlanKey& key);

const char* kernel_name(Kernel kernel);

// Why the plan was chosen, for users.
std::string describe(const Plan& plan);

}  // namespace jaxq::cuda
