// Cuts a call into tasks, and runs them.
#pragma once

#include "cpu/crew.h"
#include "fusion.h"

namespace jaxq::cpu {

// These throw std::bad_alloc, or std::invalid_argument for a call that the CPU does not serve.
void run(const FusedMatmul& call, const Crew& crew);
void run(const Matmul& matmul, const Crew& crew);
void run(const Dequantize& dequantize, const Crew& crew);

}  // namespace jaxq::cpu
