#include "cpu/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <setjmp.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jaxq::cpu {

#if defined(__x86_64__)

namespace {

enum Register { kEax, kEbx, kEcx, kEdx };

// Older compilers' __builtin_cpu_supports knows few names. Only it checks the system's support.
bool lists(unsigned leaf, unsigned subleaf, Register place, int bit) {
  unsigned found[4];
  return __get_cpuid_count(leaf, subleaf, found, found + 1, found + 2, found + 3) &&
         (found[place] >> bit & 1);
}

#if defined(JAXQ_HAS_AMX) && defined(__linux__)
sigjmp_buf after_fault;

// Some virtual machines list AMX, grant it, and then fault.
bool amx_runs() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return false;
  struct sigaction recover = {}, before;
  recover.sa_handler = [](int) { siglongjmp(after_fault, 1); };
  sigaction(SIGILL, &recover, &before);
  volatile bool ran = false;
  if (sigsetjmp(after_fault, 1) == 0) {
    char shapes[64] = {1};
    shapes[16] = 64, shapes[48] = 16;  // The first tile's bytes in a row, and its rows.
    asm volatile("ldtilecfg %0; tilezero %%tmm0; tilerelease" : : "m"(shapes));
    ran = true;
  }
  sigaction(SIGILL, &before, nullptr);
  return ran;
}
#else
bool amx_runs() { return false; }
#endif

}  // namespace

bool is_intel() { return __builtin_cpu_is("intel"); }

bool has_avx2() {
  const bool f16c = lists(1, 0, kEcx, 29);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx_vnni() { return has_avx2() && lists(7, 1, kEax, 4); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

bool has_avx512_vnni() { return has_avx512() && lists(7, 0, kEcx, 11); }

bool has_avx512_bf16() { return has_avx512_vnni() && lists(7, 1, kEax, 5); }

bool has_amx() {
  constexpr int kBf16 = 22, kInt8 = 25;
  static const bool works =
      has_avx512_bf16() && lists(7, 0, kEdx, kBf16) && lists(7, 0, kEdx, kInt8) && amx_runs();
  return works;
}

#elif defined(__aarch64__) && defined(__linux__)

// Older headers lack the names of these bits.
constexpr int kDotProductBit = 20, kMatrixBit = 13;

bool has_dotprod() { return getauxval(AT_HWCAP) >> kDotProductBit & 1; }
bool has_i8mm() { return has_dotprod() && (getauxval(AT_HWCAP2) >> kMatrixBit & 1); }

#elif defined(__aarch64__) && defined(__APPLE__)

static bool is_set(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}

bool has_dotprod() { return is_set("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return has_dotprod() && is_set("hw.optional.arm.FEAT_I8MM"); }

#else

bool has_dotprod() { return false; }
bool has_i8mm() { return false; }

#endif

#if !defined(__x86_64__)
bool is_intel() { return false; }
#endif

}  // namespace jaxq::cpu
