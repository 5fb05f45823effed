#include "cpu/isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "built_isas.h"
#include "cpu/features.h"

namespace jaxq::cpu {

// CMakeLists.txt lists in JAXQ_BUILT_ISAS those instruction sets that the compiler knows.
using Install = void(Kernels&);

#define JAXQ_DECLARE(isa) \
  namespace isa {         \
  Install install;        \
  }
JAXQ_BUILT_ISAS(JAXQ_DECLARE)

namespace {

// On every platform, so that a setting can be shared. Each architecture's go from worst to best.
constexpr std::string_view kNames[] = {"baseline", "dotprod",     "i8mm",        "avx2", "avx_vnni",
                                       "avx512",   "avx512_vnni", "avx512_bf16", "amx"};

struct Level {
  const char* name;
  bool (*is_available)();
  Install* install;  // Replaces those of the levels before it that it does better.
};

#define JAXQ_LEVEL(isa) {#isa, has_##isa, isa::install},
constexpr Level kLevels[] = {JAXQ_BUILT_ISAS(JAXQ_LEVEL)};

auto rank(std::string_view name) { return std::find(std::begin(kNames), std::end(kNames), name); }

Isa choose_isa() {
  const char* variable = std::getenv("JAXQ_CPU_ISA");
  const auto cap = variable && *variable ? rank(variable) : std::end(kNames) - 1;
  if (cap == std::end(kNames)) {
    std::string names;
    for (std::string_view name : kNames) (names += names.empty() ? "" : ", ") += name;
    throw std::invalid_argument("JAXQ_CPU_ISA must be one of " + names + "; got '" + variable +
                                "'");
  }
  Isa best{};
  for (const Level& level : kLevels) {
    if (rank(level.name) > cap || !level.is_available()) continue;
    // Intel's vdpbf16ps takes longer than the two multiply-adds that it replaces.
    if (level.name == std::string_view("avx512_bf16") && is_intel() && *cap != level.name) continue;
    best.name = level.name;
    level.install(best.kernels);
  }
  return best;
}

}  // namespace

const Isa& active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Level& level : kLevels) {
    if (level.is_available()) names.push_back(level.name);
  }
  return names;
}

}  // namespace jaxq::cpu
