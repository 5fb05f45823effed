// Which instruction sets the processor and the operating system offer. Each implies those that its
// kernels build on.
#pragma once

namespace jaxq::cpu {

inline bool has_baseline() { return true; }

// x86-64
bool is_intel();
bool has_avx2();
bool has_avx_vnni();
bool has_avx512();
bool has_avx512_vnni();
bool has_avx512_bf16();
bool has_amx();  // The first call asks Linux for permission to use it.

// Arm
bool has_dotprod();
bool has_i8mm();

}  // namespace jaxq::cpu
