#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef JAXQ_X86_64
#include <cpuid.h>
#endif

namespace jaxq::cpu {
namespace {

#ifdef JAXQ_X86_64
const Kernels* avx2_kernels() {
  // Older compilers' __builtin_cpu_supports does not know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool supported = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return supported ? &avx2::kKernels : nullptr;
}

const Kernels* avx512_kernels() {
  const bool supported = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  return supported && avx2_kernels() ? &avx512::kKernels : nullptr;
}
#else
const Kernels* avx2_kernels() { return nullptr; }
const Kernels* avx512_kernels() { return nullptr; }
#endif

Isa choose_isa() {
  const Isa worst_first[] = {
      {"baseline", &baseline::kKernels}, {"avx2", avx2_kernels()}, {"avx512", avx512_kernels()}};
  const char* variable = std::getenv("JAXQ_CPU_ISA");
  const std::string cap = variable ? variable : "";
  Isa best = worst_first[0];
  for (const Isa& isa : worst_first) {
    if (isa.kernels) best = isa;
    if (cap == isa.name) return best;
  }
  if (cap.empty()) return best;
  throw std::invalid_argument("JAXQ_CPU_ISA must be baseline, avx2 or avx512, got '" + cap + "'");
}

}  // namespace

const Isa& active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace jaxq::cpu
