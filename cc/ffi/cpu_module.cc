// jaxq._cpu: the CPU handlers, which run jobs with the help of XLA's thread pool.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "cpu/attention/job.h"
#include "cpu/isa.h"
#include "cpu/job.h"
#include "cpu/plan.h"
#include "ffi/cached.h"
#include "ffi/fused.h"
#include "ffi/module.h"
#include "ffi/plan_bindings.h"
#include "ffi/slices.h"
#include "ffi/sub1_bindings.h"
#include "ffi/validate.h"

namespace jaxq {
namespace {

using cpu::run;

void run(const CachedCall& call, const cpu::Crew& crew) {
  for (const auto& [target, source, bytes] : call.copies) std::memcpy(target, source, bytes);
  run(call.problem, crew);
}

template <class Problem, ffi::ErrorOr<Problem> parse(const Call&)>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    const SlicedOperands sliced({operands, results, attributes});
    const auto problem = parse({sliced.get(), results, attributes, /*on_gpu=*/false});
    if (problem.has_error()) return problem.error();
    const auto schedule = [&](void (*helper)()) { pool.Schedule([helper] { helper(); }); };
    run(*problem, cpu::Crew(pool.num_threads(), schedule));
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxq: out of memory"};
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxq: ") + error.what());
  }
}

nanobind::tuple plan(int64_t m, const std::string& name, const std::string& format,
                     bool x_is_bfloat16, bool has_zeros, bool fits_bytes) {
  const auto activations = find_activations(name);
  if (!activations) throw std::invalid_argument("unknown activations " + name);
  const auto id = find_format(format);
  if (!id) throw std::invalid_argument("unknown format " + format);
  const DType x_dtype = x_is_bfloat16 ? DType::kBF16 : DType::kF32;
  const auto plan = cpu::plan_matmul({*id, fits_bytes, has_zeros, x_dtype, *activations}, m);
  return nanobind::make_tuple(cpu::describe(plan), plan.reason);
}

#define JAXQ_HANDLER(name, ...) \
  XLA_FFI_DEFINE_HANDLER(name, (handle<__VA_ARGS__>), bind_call<ffi::ThreadPool>())

JAXQ_HANDLER(kMatmul, Matmul, parse_matmul);
JAXQ_HANDLER(kRaggedDot, Matmul, parse_ragged_dot);
JAXQ_HANDLER(kFusedMatmul, FusedMatmul, parse_fused_matmul);
JAXQ_HANDLER(kDequantize, Dequantize, parse_dequantize);
JAXQ_HANDLER(kCachedAttention, CachedCall, parse_cached_attention);

}  // namespace
}  // namespace jaxq

NB_MODULE(_cpu, module) {
  using nanobind::arg;
  jaxq::export_handlers(module, {{"matmul", jaxq::kMatmul},
                                 {"ragged_dot", jaxq::kRaggedDot},
                                 {"fused_matmul", jaxq::kFusedMatmul},
                                 {"dequantize", jaxq::kDequantize},
                                 {"cached_attention", jaxq::kCachedAttention}});
  jaxq::export_cuda_plan(module);
  jaxq::export_sub1_codec(module);
  module.def("plan_cpu", jaxq::plan, arg("m"), arg("activations") = "float", arg("format") = "int4",
             arg("x_is_bfloat16") = false, arg("has_zeros") = false, arg("fits_bytes") = true);
  module.def("available_isas", jaxq::cpu::available_isas);
}
