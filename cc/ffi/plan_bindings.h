// Exports the choice of CUDA kernel from the CPU module, so that it needs no GPU or CUDA build.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <string>

#include "cuda/attention/problem.h"
#include "cuda/cached/problem.h"
#include "cuda/experts/problem.h"
#include "cuda/plan.h"

namespace jaxq {

inline cuda::Device device_of(const std::array<int, 4>& fields) {
  return {fields[0], fields[1], fields[2], fields[3] != 0};
}

inline void export_cuda_plan(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  auto plan = [](const std::string& format_name, const std::string& x_dtype,
                 const std::string& activations, const std::string& kernel, int64_t stack,
                 int64_t m, int n, int k, int group_size, bool has_zeros, std::array<int, 4> device,
                 bool ragged) {
    auto known = [](auto found, const std::string& what) {
      if (!found) throw std::invalid_argument("unknown " + what);
      return *found;
    };
    // An integer x is planned as float32 is: it is never used as it comes.
    const DType dtype = x_dtype == "bfloat16"  ? DType::kBF16
                        : x_dtype == "float16" ? DType::kF16
                                               : DType::kF32;
    const cuda::Workload work{known(find_format(format_name), "format " + format_name),
                              dtype,
                              known(find_activations(activations), "activations " + activations),
                              stack,
                              m,
                              n,
                              k,
                              group_size,
                              has_zeros,
                              ragged};
    const cuda::Plan plan = cuda::plan_matmul(work, device_of(device),
                                              known(cuda::find_kernel(kernel), "kernel " + kernel));
    return nb::make_tuple(cuda::kernel_name(plan.kernel), cuda::describe(plan),
                          plan.workspace_per_token, plan.gemm.exchange_bytes());
  };
  module.def("plan_cuda", plan, nb::kw_only(), "format"_a, "x_dtype"_a, "activations"_a, "kernel"_a,
             "stack"_a, "m"_a, "n"_a, "k"_a, "group_size"_a, "has_zeros"_a, "device"_a,
             "ragged"_a = false);

  auto plan_attention = [](int keys, int head_dim, const std::string& pv, const std::string& kernel,
                           std::array<int, 4> device) {
    const auto plan =
        cuda::attention::plan_attention(keys, head_dim, pv, kernel, device_of(device));
    const bool runs = plan.kernel != cuda::Kernel::kAuto;
    return nb::make_tuple(runs ? cuda::kernel_name(plan.kernel) : "none", plan.head_bytes());
  };
  module.def("plan_attention", plan_attention, nb::kw_only(), "keys"_a, "head_dim"_a, "pv"_a,
             "kernel"_a, "device"_a);

  auto plan_cached = [](int tokens, int kv_heads, int group_heads, int head_dim, int capacity,
                        int64_t window) {
    return cuda::cached::plan_cached_attention(tokens, kv_heads, group_heads, head_dim, capacity,
                                               window)
        .head_bytes;
  };
  module.def("plan_cached_attention", plan_cached, nb::kw_only(), "tokens"_a, "kv_heads"_a,
             "group_heads"_a, "head_dim"_a, "capacity"_a, "window"_a);

  auto plan_experts = [](int64_t experts, int64_t k, int64_t inner, int64_t n, int element_bytes) {
    const cuda::experts::Layout layout(experts, k, inner, n, element_bytes);
    return nb::make_tuple(layout.bytes_per_row(), layout.bytes_besides());
  };
  module.def("plan_expert_mlp", plan_experts, nb::kw_only(), "experts"_a, "k"_a, "inner"_a, "n"_a,
             "element_bytes"_a);
}

}  // namespace jaxq
