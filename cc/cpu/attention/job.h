// Cuts attention over a cache into tasks, and runs them.
#pragma once

#include "cache.h"
#include "cpu/crew.h"

namespace jaxq::cpu {

// Throws std::bad_alloc.
void run(const CachedAttention& problem, const Crew& crew);

}  // namespace jaxq::cpu
