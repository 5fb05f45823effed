// jaxq._cpu: the CPU handlers, which run jobs on XLA's thread pool.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "cpu/job.h"
#include "ffi/module.h"
#include "ffi/plan_bindings.h"
#include "ffi/sub1_bindings.h"
#include "ffi/validate.h"

namespace jaxq {
namespace {

// The calling thread is worker 0. Whoever finishes the last block fulfils the promise.
void start(const std::shared_ptr<cpu::Job>& job, ffi::ThreadPool& pool, ffi::Promise& promise) {
  try {
    for (int worker = 1; worker < job->workers(); ++worker) {
      pool.Schedule([job, promise, worker]() mutable {
        if (job->work(worker)) promise.SetAvailable();
      });
    }
  } catch (const std::bad_alloc&) {
    // Those already scheduled are using the buffers, so the job goes on with fewer workers.
  }
  if (job->work(0)) promise.SetAvailable();
}

template <auto parse>
ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  try {
    const auto problem = parse({operands, results, attributes});
    if (problem.has_value()) {
      start(std::make_shared<cpu::Job>(*problem, pool.num_threads()), pool, promise);
    } else {
      promise.SetError(problem.error());
    }
  } catch (const std::bad_alloc&) {
    promise.SetError({ffi::ErrorCode::kResourceExhausted, "jaxq: out of memory"});
  } catch (const std::invalid_argument& error) {
    promise.SetError(ffi::Error::InvalidArgument(std::string("jaxq: ") + error.what()));
  }
  return future;
}

nanobind::tuple plan(int64_t m, const std::string& name, const std::string& format) {
  const auto activations = find_activations(name);
  if (!activations) throw std::invalid_argument("unknown activations " + name);
  const auto id = find_format(format);
  if (!id && !format.empty()) throw std::invalid_argument("unknown format " + format);
  const auto [kernel, reason] = cpu::describe_matmul(m, *activations, id == kSub1);
  return nanobind::make_tuple(kernel, reason);
}

XLA_FFI_DEFINE_HANDLER(kMatmul, handle<parse_matmul>, bind_call<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kRaggedDot, handle<parse_ragged_dot>, bind_call<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kDequantize, handle<parse_dequantize>, bind_call<ffi::ThreadPool>());

}  // namespace
}  // namespace jaxq

NB_MODULE(_cpu, module) {
  jaxq::export_handlers(module, {{"matmul", jaxq::kMatmul},
                                 {"ragged_dot", jaxq::kRaggedDot},
                                 {"dequantize", jaxq::kDequantize}});
  jaxq::export_cuda_plan(module);
  jaxq::export_sub1_codec(module);
  module.def("plan_cpu", jaxq::plan, nanobind::arg("m"), nanobind::arg("activations") = "float",
             nanobind::arg("format") = "");
}
