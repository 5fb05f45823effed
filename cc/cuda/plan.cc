#include "cuda/plan.h"

namespace jaxq::cuda {

Plan plan_matmul(const PlanKey& key) {
  if (key.m > kMaxDecodeTokens) return {Kernel::kDequantize, {}};
  return {Kernel::kDecode, {8, 1, 2}};
}

const char* kernel_name(Kernel kernel) {
  return kernel == Kernel::kDecode ? "decode" : "dequantize + dot";
}

std::string describe(const Plan& plan) {
  if (plan.kernel == Kernel::kDequantize) return "more than 16 tokens go to XLA's dot";
  return "up to 16 tokens are bound by reading the weights";
}

}  // namespace jaxq::cuda
