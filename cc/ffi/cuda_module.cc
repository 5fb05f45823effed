// The Python module jaxq._cuda: XLA's handlers for the CUDA kernels.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <thread>

#include "cuda/attention/launch.h"
#include "cuda/cached/launch.h"
#include "cuda/experts/launch.h"
#include "cuda/launch.h"
#include "ffi/attention.h"
#include "ffi/buffers.h"
#include "ffi/cached.h"
#include "ffi/experts.h"
#include "ffi/fused.h"
#include "ffi/module.h"
#include "ffi/validate.h"

namespace jaxq {
namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 30;  // Kernels count tokens in 32 bits.

ffi::Error to_error(cudaError_t error) {
  if (error == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jaxq: ") + cudaGetErrorString(error));
}

// The kernels read weights, and write float matrices, in vectors.
ffi::Error check_alignment(const Weights& w, const void* out) {
  const uintptr_t bits = uintptr_t(w.codes) | uintptr_t(w.group_scales) | uintptr_t(w.zeros) |
                         uintptr_t(w.levels) | uintptr_t(out);
  if (bits % 16 == 0) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jaxq: the weights must be aligned to 16 bytes");
}

ffi::ErrorOr<cuda::Kernel> forced_kernel(const ffi::Dictionary& attributes) {
  const auto name = attributes.get<std::string_view>("kernel");
  if (const auto kernel = name.has_value() ? cuda::find_kernel(*name) : std::nullopt)
    return *kernel;
  return ffi::Unexpected(ffi::Error::InvalidArgument("jaxq: kernel is missing or unknown"));
}

// A program that was exported for another GPU may not suit this one's plan. The decode kernel
// needs no workspace, and a fused kernel serves wherever the plan would dequantize.
cuda::Plan feasible_plan(const Matmul& matmul, const cuda::Device& device, cuda::Kernel forced,
                         int64_t workspace_bytes) {
  cuda::Workload work = cuda::workload_of(matmul);
  cuda::Plan plan = cuda::plan_matmul(work, device, forced);
  if (plan.kernel == cuda::Kernel::kDequantize) {
    if (work.format == kSub1) return cuda::plan_matmul(work, device, cuda::Kernel::kGather);
    if (device.architecture < 75) return cuda::plan_matmul(work, device, cuda::Kernel::kDp4a);
    plan = cuda::plan_matmul(work, device, cuda::Kernel::kMma);
  }
  if (const int64_t lacking = plan.workspace_bytes(work) - workspace_bytes; lacking > 0) {
    work.exchange_bytes = std::max<int64_t>(0, plan.gemm.exchange_bytes() - lacking);
    plan = cuda::plan_matmul(work, device, plan.kernel);
  }
  if (plan.workspace_bytes(work) <= workspace_bytes) return plan;
  work.has_workspace = false;
  return cuda::plan_matmul(work, device, cuda::Kernel::kDecode);
}

template <auto parse>
ffi::Error run_matmul(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  const auto matmul = parse({operands, results, attributes});
  if (matmul.has_error()) return matmul.error();
  if (matmul->m == 0 || matmul->weights.stack == 0) return ffi::Error::Success();
  if (matmul->x_stack() * matmul->m > kMaxTokens) {
    return ffi::Error::InvalidArgument("jaxq: x has more than 2^30 tokens");
  }
  const auto forced = forced_kernel(attributes);
  if (forced.has_error()) return forced.error();

  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  if (results.size() > 1) {
    const ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(1);
    workspace = buffer.untyped_data(), workspace_bytes = buffer.size_bytes();
  }
  if (auto error = check_alignment(matmul->weights, workspace); error.failure()) return error;

  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  try {
    const cuda::Plan plan = feasible_plan(*matmul, device, *forced, workspace_bytes);
    return to_error(cuda::launch_matmul(*matmul, plan, workspace, device, stream));
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxq: ") + error.what());
  }
}

ffi::Error run_fused_matmul(cudaStream_t stream, ffi::RemainingArgs operands,
                            ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto fused = parse_fused_matmul({operands, results, attributes});
  if (fused.has_error()) return fused.error();
  if (fused->parts[0].m == 0) return ffi::Error::Success();
  const ffi::AnyBuffer workspace = **results.get<ffi::AnyBuffer>(results.size() - 1);
  for (int i = 0; i < fused->count; ++i) {
    auto error = check_alignment(fused->parts[i].weights, workspace.untyped_data());
    if (error.failure()) return error;
  }

  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  const auto plan = guarded([&] {
    const cuda::Plan plan = cuda::plan_fused_matmul(*fused, device, workspace.size_bytes());
    require(plan.workspace_per_token * fused->parts[0].m <= workspace.size_bytes(),
            "the workspace is too small");
    return plan;
  });
  if (plan.has_error()) return plan.error();
  return to_error(
      cuda::launch_fused_matmul(*fused, *plan, workspace.untyped_data(), device, stream));
}

ffi::Error run_expert_mlp(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto layer = parse_expert_mlp({operands, results, attributes});
  if (layer.has_error()) return layer.error();
  if (layer->routing.tokens == 0) return ffi::Error::Success();
  const auto forced = forced_kernel(attributes);
  if (forced.has_error()) return forced.error();
  for (const Matmul* matmul : {&layer->ups[0], &layer->ups[1], &layer->down}) {
    if (auto error = check_alignment(matmul->weights, matmul->out); error.failure()) return error;
  }

  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  const auto plan = [&](const Matmul& matmul) {
    return feasible_plan(matmul, device, *forced, layer->matmul_workspace_bytes);
  };
  const auto launched = guarded([&] {
    return *forced == cuda::Kernel::kAuto && cuda::experts::needs_no_sort(*layer, device)
               ? cuda::experts::launch_unsorted(*layer, device, stream)
               : cuda::experts::launch_sorted(*layer, plan, device, stream);
  });
  return launched.has_error() ? launched.error() : to_error(*launched);
}

ffi::Error run_dequantize(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto dequantize = parse_dequantize({operands, results, attributes});
  if (dequantize.has_error()) return dequantize.error();
  if (dequantize->weights.stack == 0) return ffi::Error::Success();
  if (auto error = check_alignment(dequantize->weights, dequantize->out); error.failure()) {
    return error;
  }
  return to_error(cuda::launch_dequantize(*dequantize, stream));
}

ffi::Error run_attention(cudaStream_t stream, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, ffi::Dictionary attributes) {
  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  const auto problem = parse_attention({operands, results, attributes}, device);
  if (problem.has_error()) return problem.error();
  if (problem->batch == 0 || problem->heads == 0 || problem->queries == 0) {
    return ffi::Error::Success();
  }
  return to_error(cuda::attention::launch_attention(*problem, device, stream));
}

ffi::Error run_cached_attention(cudaStream_t stream, ffi::RemainingArgs operands,
                                ffi::RemainingRets results, ffi::Dictionary attributes) {
  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  const auto call = parse_cached_attention({operands, results, attributes}, device);
  if (call.has_error()) return call.error();
  for (const auto& [target, source, bytes] : call->copies) {
    const auto error = cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
    if (error) return to_error(error);
  }
  if (call->problem.batch == 0 || call->problem.tokens == 0) return ffi::Error::Success();
  return to_error(cuda::cached::launch_cached_attention(call->problem, device, stream));
}

using Stream = ffi::PlatformStream<cudaStream_t>;
XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul<parse_matmul>, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRaggedDot, run_matmul<parse_ragged_dot>, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExpertMlp, run_expert_mlp, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kAttention, run_attention, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kFusedMatmul, run_fused_matmul, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kCachedAttention, run_cached_attention, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kDequantize, run_dequantize, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});

// The fields of cuda::Device. Raises if the kernels do not load on the device.
nanobind::tuple describe_device(int ordinal) {
  cuda::Device device;
  cudaError_t error;
  // The current device belongs to a thread. Setting the caller's back would create a context on it.
  std::thread([&] {
    error = cudaSetDevice(ordinal);
    if (!error) error = cuda::current_device(device);
  }).join();
  if (error) throw std::runtime_error(cudaGetErrorString(error));
  return nanobind::make_tuple(device.architecture, device.multiprocessors, device.shared_bytes,
                              device.has_wgmma);
}

}  // namespace
}  // namespace jaxq

NB_MODULE(_cuda, module) {
  jaxq::export_handlers(module, {{"matmul", jaxq::kMatmul},
                                 {"ragged_dot", jaxq::kRaggedDot},
                                 {"expert_mlp", jaxq::kExpertMlp},
                                 {"fused_matmul", jaxq::kFusedMatmul},
                                 {"attention", jaxq::kAttention},
                                 {"cached_attention", jaxq::kCachedAttention},
                                 {"dequantize", jaxq::kDequantize}});
  module.def("describe_device", jaxq::describe_device);
  module.attr("ARCHITECTURES") = JAXQ_ARCHITECTURES;
  module.attr("CUDA_VERSION") =
      nanobind::str("{}.{}").format(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}
