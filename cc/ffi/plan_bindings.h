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

template <class T>
T known(std::optional<T> found, const std::string& what) {
  if (!found) throw std::invalid_argument("unknown " + what);
  return *found;
}

// What a plan's main launch takes: (threads in a block, the most that the kernel's registers
// allow, shared bytes, blocks in a cluster).
inline nanobind::tuple resources_of(const cuda::Plan& plan) {
  using cuda::Kernel;
  if (plan.kernel == Kernel::kDecode) {
    return nanobind::make_tuple(32 * plan.decode.warps(), 32 * plan.max_warps,
                                plan.decode_layout.bytes, 1 << plan.decode.log_cluster);
  }
  if (plan.kernel == Kernel::kWgmma || plan.kernel == Kernel::kMma) {
    const int most = plan.kernel == Kernel::kMma
                         ? cuda::mma::kThreads
                         : 128 + 32 * cuda::wgmma::kShapes[plan.gemm.shape].rows;
    return nanobind::make_tuple(plan.gemm.threads, most, plan.gemm_layout.bytes, plan.gemm.peers);
  }
  // The other kernels' blocks are of a size that suits any card.
  return nanobind::make_tuple(1, 1, plan.kernel == Kernel::kGather ? plan.gather.shared_bytes() : 0,
                              1);
}

// Gives a function of Python's arguments, which returns report(plan).
template <class Report>
auto planner(Report report) {
  return [report](const std::string& format_name, const std::string& x_dtype,
                  const std::string& activations, const std::string& kernel, int64_t stack,
                  int64_t m, int n, int k, int group_size, bool has_zeros,
                  std::array<int, 4> fields, bool ragged) {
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
    const cuda::Device device = device_of(fields);
    return report(
        cuda::plan_matmul(work, device, known(cuda::find_kernel(kernel), "kernel " + kernel)));
  };
}

// resources_of, for a fused call of `parts` like matrices. Up to 16 tokens, it has a norm.
inline nanobind::tuple fused_resources(const std::string& format_name, int64_t m, int n, int k,
                                       int group_size, bool has_zeros, int parts, bool gated,
                                       std::array<int, 4> fields) {
  static constexpr uint16_t kPresent = 0;  // The planner asks only whether an array is there.
  FusedMatmul fused{parts, gated ? Gate::kSilu : Gate::kNone};
  if (m <= cuda::decode::kMaxTokens) fused.norm.gain = &kPresent;
  for (Matmul& part : fused.parts) {
    Weights& w = part.weights;
    part.m = m, w.stack = 1, w.n = n, w.k = k;
    w.format = known(find_format(format_name), "format " + format_name);
    if (has_zeros) w.zeros = &kPresent;
    if (group_size != kPerChannel) w.group_scales = &kPresent;
    while (1 << w.group_shift < group_size) ++w.group_shift;
  }
  const cuda::Device device = device_of(fields);
  return resources_of(cuda::plan_fused_matmul(fused, device, INT64_MAX));
}

inline void export_cuda_plan(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  auto define = [&](const char* name, auto report) {
    module.def(name, planner(report), nb::kw_only(), "format"_a, "x_dtype"_a, "activations"_a,
               "kernel"_a, "stack"_a, "m"_a, "n"_a, "k"_a, "group_size"_a, "has_zeros"_a,
               "device"_a, "ragged"_a = false);
  };
  define("plan_cuda", [](const cuda::Plan& plan) {
    return nb::make_tuple(cuda::kernel_name(plan.kernel), cuda::describe(plan),
                          plan.workspace_per_token, plan.gemm.exchange_bytes());
  });
  define("cuda_resources", resources_of);
  module.def("fused_cuda_resources", fused_resources, nb::kw_only(), "format"_a, "m"_a, "n"_a,
             "k"_a, "group_size"_a, "has_zeros"_a, "parts"_a, "gated"_a, "device"_a);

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

  // With the shallowest ring, which the launch falls back to.
  auto cached_shared_bytes = [](int dim, int element_bytes, int rows) {
    const int tile_rows = cuda::cached::plan_cached_attention(rows, 1, 1, dim, 1, 0).tile_rows;
    return cuda::cached::Layout{dim, element_bytes, tile_rows}.bytes(rows, 1);
  };
  module.def("cached_attention_shared_bytes", cached_shared_bytes, nb::kw_only(), "dim"_a,
             "element_bytes"_a, "rows"_a);

  auto plan_experts = [](int64_t experts, int64_t k, int64_t inner, int64_t n, int element_bytes) {
    const cuda::experts::Layout layout(experts, k, inner, n, element_bytes);
    return nb::make_tuple(layout.bytes_per_row(), layout.bytes_besides());
  };
  module.def("plan_expert_mlp", plan_experts, nb::kw_only(), "experts"_a, "k"_a, "inner"_a, "n"_a,
             "element_bytes"_a);
}

}  // namespace jaxq
