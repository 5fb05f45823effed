// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace jaxq::cpu {

struct Isa {
  const char* name;
  Kernels kernels;
};

// The best that the processor has and JAXQ_CPU_ISA allows. The variable is read once.
// Throws std::invalid_argument if it names no instruction set.
const Isa& active_isa();

// Those that this build and this processor have, from the worst to the best.
std::vector<std::string> available_isas();

}  // namespace jaxq::cpu
