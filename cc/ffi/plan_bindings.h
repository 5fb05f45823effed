// Exports the choice of CUDA kernel from the CPU module, so that it needs no GPU or CUDA build.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <string>

#include "cuda/plan.h"

namespace jaxq {

inline void export_cuda_plan(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  auto plan = [](const std::string& name, const std::string& x_dtype, int64_t stack, int64_t m,
                 int n, int k, int group_size, bool has_zeros, std::array<int, 3> device) {
    const auto format = find_format(name);
    if (!format) throw nb::value_error(("unknown format " + name).c_str());
    const DType dtype = x_dtype == "bfloat16"  ? DType::kBF16
                        : x_dtype == "float16" ? DType::kF16
                                               : DType::kF32;
    const cuda::Plan plan =
        cuda::plan_matmul({*format, dtype, stack, m, n, k, group_size, has_zeros},
                          {device[0], device[1], device[2]});
    return nb::make_tuple(cuda::kernel_name(plan.kernel), cuda::describe(plan));
  };
  module.def("plan_cuda", plan, nb::kw_only(), "format"_a, "x_dtype"_a, "stack"_a, "m"_a, "n"_a,
             "k"_a, "group_size"_a, "has_zeros"_a, "device"_a);
}

}  // namespace jaxq
