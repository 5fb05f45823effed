// Chooses a kernel and its geometry. Pure host code, so it is tested without a GPU.
#pragma once

#include <string>

#include "cuda/decode/geometry.h"
#include "problem.h"

namespace jaxq::cuda {

struct Device {
  int architecture;  // That the running code was compiled for: compute capability times ten.
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
};

// All that the choice may depend on.
struct Workload {
  FormatId format;
  DType x_dtype;
  int64_t stack, m;
  int n, k;
  int group_size;
  bool has_zeros;
};

Workload workload_of(const Matmul& matmul);

enum class Kernel { kDecode, kDequantize };

struct Plan {
  Kernel kernel;
  decode::Footprint footprint;
  decode::Geometry decode;
};

Plan plan_matmul(const Workload& work, const Device& device);

const char* kernel_name(Kernel kernel);

// Why the plan was chosen, for users.
std::string describe(const Plan& plan);

}  // namespace jaxq::cuda
