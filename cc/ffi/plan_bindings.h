// Exports the choice of CUDA kernel from the CPU module, so that it needs no GPU or CUDA build.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string>

#include "cuda/plan.h"

namespace jaxq {

inline void export_cuda_plan(nanobind::module_& module) {
  module.def("plan_cuda", [](const std::string& name, int64_t m, int n, int k, int architecture) {
    const auto format = find_format(name);
    if (!format) throw nanobind::value_error(("unknown format " + name).c_str());
    const cuda::Plan plan = cuda::plan_matmul({*format, m, n, k, architecture});
    return nanobind::make_tuple(cuda::kernel_name(plan.kernel), cuda::describe(plan));
  });
}

}  // namespace jaxq
