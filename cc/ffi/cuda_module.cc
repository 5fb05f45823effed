// The Python module jaxq._cuda: XLA's handlers for the CUDA kernels.
#include <string>

#include "cuda/launch.h"
#include "ffi/module.h"
#include "ffi/validate.h"

namespace jaxq {
namespace {

ffi::Error to_error(cudaError_t error) {
  if (error == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jaxq: ") + cudaGetErrorString(error));
}

// The kernels read weights, and write float matrices, in vectors.
ffi::Error check_alignment(const Weights& w, const void* out) {
  const uintptr_t bits =
      uintptr_t(w.codes) | uintptr_t(w.group_scales) | uintptr_t(w.zeros) | uintptr_t(out);
  if (bits % 16 == 0) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jaxq: the weights must be aligned to 16 bytes");
}

ffi::Error run_matmul(cudaStream_t stream, ffi::RemainingArgs operands,
                      ffi::Result<ffi::AnyBuffer> result, ffi::Dictionary attributes) {
  const auto matmul = parse_matmul({operands, *result, attributes});
  if (matmul.has_error()) return matmul.error();
  if (result->element_count() == 0) return ffi::Error::Success();
  if (auto error = check_alignment(matmul->weights, nullptr); error.failure()) return error;

  cuda::Device device;
  if (auto error = cuda::current_device(device)) return to_error(error);
  const cuda::Plan plan = cuda::plan_matmul(cuda::workload_of(*matmul), device);
  if (plan.kernel != cuda::Kernel::kDecode) {
    return ffi::Error::InvalidArgument("jaxq: the CUDA matmul takes at most 16 tokens");
  }
  return to_error(visit_format(matmul->weights.format, [&](auto tag) {
    return cuda::launch_decode<typename decltype(tag)::Type>(*matmul, plan, device, stream);
  }));
}

ffi::Error run_dequantize(cudaStream_t stream, ffi::RemainingArgs operands,
                          ffi::Result<ffi::AnyBuffer> result, ffi::Dictionary attributes) {
  const auto dequantize = parse_dequantize({operands, *result, attributes});
  if (dequantize.has_error()) return dequantize.error();
  if (result->element_count() == 0) return ffi::Error::Success();
  if (auto error = check_alignment(dequantize->weights, dequantize->out); error.failure()) {
    return error;
  }
  return to_error(cuda::launch_dequantize(*dequantize, stream));
}

using Stream = ffi::PlatformStream<cudaStream_t>;
XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kDequantize, run_dequantize, bind_call<Stream>(),
                       {ffi::Traits::kCmdBufferCompatible});

// (architecture, multiprocessors, shared bytes). Raises if the kernels do not load on the device.
nanobind::tuple describe_device(int ordinal) {
  cuda::Device device;
  int previous;
  cudaError_t error = cudaGetDevice(&previous);
  if (!error && !(error = cudaSetDevice(ordinal))) {
    error = cuda::current_device(device);
    cudaSetDevice(previous);
  }
  if (error) throw std::runtime_error(cudaGetErrorString(error));
  return nanobind::make_tuple(device.architecture, device.multiprocessors, device.shared_bytes);
}

}  // namespace
}  // namespace jaxq

NB_MODULE(_cuda, module) {
  jaxq::export_handlers(module, {{"matmul", jaxq::kMatmul}, {"dequantize", jaxq::kDequantize}});
  module.def("describe_device", jaxq::describe_device);
  module.attr("ARCHITECTURES") = JAXQ_ARCHITECTURES;
  module.attr("CUDA_VERSION") =
      nanobind::str("{}.{}").format(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}
