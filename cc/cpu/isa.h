// Chooses the instruction set at run time.
#pragma once

#include "cpu/kernels.h"

namespace jaxq::cpu {

struct Isa {
  const char* name;
  const Kernels* kernels;  // Null if this build or this processor lacks it.
};

// The best that the processor has and JAXQ_CPU_ISA allows. The variable is read once.
// Throws std::invalid_argument if it names no instruction set.
const Isa& active_isa();

}  // namespace jaxq::cpu
