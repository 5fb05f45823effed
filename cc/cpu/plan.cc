#include "cpu/plan.h"

#include "cpu/byte_levels.h"
#include "cpu/isa.h"

namespace jaxq::cpu {
namespace {

// AMX multiplies 13 tokens at once, however few of them are real.
constexpr int kLeastAmxTokens = 7;

// All of these give the same bits.
const MatmulKernel& integer_kernel(const Kernels& kernels, const Traits& traits, int64_t tokens) {
  if (traits.activations == Activations::kInt16 || !kernels.bytes) return kernels.shorts;
  if (kernels.amx_bytes && tokens >= kLeastAmxTokens) return kernels.amx_bytes;
  const bool saturates = kernels.bytes_saturate && byte_offset(traits.format) > 64;
  return saturates ? kernels.shorts : kernels.bytes;
}

}  // namespace

Traits traits_of(const FusedMatmul& call) {
  const Matmul& first = call.parts[0];
  Traits traits{first.weights.format, true, first.weights.zeros != nullptr, first.x_dtype,
                first.activations};
  for (int part = 0; part < call.count; ++part) {
    traits.fits_bytes &= fits_bytes(call.parts[part].weights);
  }
  return traits;
}

Plan plan_matmul(const Traits& traits, int64_t tokens) {
  static_assert(kMaxStreamingTokens == 16, "the reasons name it");
  const Kernels& kernels = active_isa().kernels;
  if (traits.format == kSub1) {
    return {kernels.sparse, "sparse",
            "sub1's codes are looked up as they stream in, and zeros are skipped"};
  }
  const bool is_float = traits.activations == Activations::kFloat;
  if (traits.fits_bytes && !is_float && traits.activations != Activations::kFp8) {
    return {integer_kernel(kernels, traits, tokens), "integer GEMM",
            "integer activations meet the codes in exact integer sums"};
  }
  if (tokens <= kMaxStreamingTokens) {
    return {kernels.streaming, "streaming",
            "up to M=16, weights are decoded as they stream in from memory"};
  }
  const MatmulKernel& halves = kernels.amx_bfloat16 ? kernels.amx_bfloat16 : kernels.bfloat16;
  if (halves && is_float && traits.x_dtype == DType::kBF16 && traits.fits_bytes &&
      !traits.has_zeros) {
    return {halves, "bfloat16 GEMM", "above M=16, x meets codes that bfloat16 holds exactly"};
  }
  return {kernels.panel, "panel GEMM",
          "above M=16, weights are decoded into the cache and shared by many tokens"};
}

std::string describe(const Plan& plan) {
  const char* instructions = plan.kernel.instructions;
  return std::string(plan.name) + " (" + active_isa().name +
         (instructions ? std::string(", ") + instructions : "") + ")";
}

}  // namespace jaxq::cpu
