// Gathers the kernels of one instruction set, which JAXQ_ISA names.
#include "cpu/kernels.h"

namespace jaxq::cpu::JAXQ_ISA {

void install_floats(Kernels&), install_attention(Kernels&), install_dots(Kernels&);

void install(Kernels& kernels) {
#if JAXQ_WIDER_VECTORS
  install_floats(kernels);
  install_attention(kernels);
#endif
  install_dots(kernels);
}

}  // namespace jaxq::cpu::JAXQ_ISA
