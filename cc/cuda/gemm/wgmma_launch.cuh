// Launches the wgmma kernel.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/gemm/wgmma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::wgmma {

using Function = void (*)(Params);

template <class Decoder, class Encoder, Span kSpan>
Function select_size(int tokens) {
  if constexpr (kSpan == Span::kAll || kSpan == Span::kPlain) {
    if (tokens == 32) return kernel<Decoder, Encoder, 32, kSpan>;
    if (tokens == 256) return kernel<Decoder, Encoder, 256, kSpan>;
  }
  return tokens == 64 ? kernel<Decoder, Encoder, 64, kSpan> : kernel<Decoder, Encoder, 128, kSpan>;
}

template <class Decoder>
Function select_kernel(const Plan& plan) {
  using E = Encoding;
  const int tokens = plan.wgmma.tokens;
  const E encoding = plan.encoding == E::kScaledF16 ? E::kF16 : plan.encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kInt8, E::kE4m3>(encoding, [&](auto tag) -> Function {
    using Encoder = typename decltype(tag)::Type;
    constexpr Span kUnscaled =
        Encoder::kActivations == Activations::kFp8 ? Span::kPlain : Span::kAll;
    if constexpr (takes<Decoder>(Encoder::kActivations)) {
      if constexpr (Encoder::kQuantized) {
        if (plan.span == Span::kScaled) return select_size<Decoder, Encoder, Span::kScaled>(tokens);
        if (plan.span == Span::kSmall) return select_size<Decoder, Encoder, Span::kSmall>(tokens);
      }
      return select_size<Decoder, Encoder, kUnscaled>(tokens);
    }
    return nullptr;
  });
}

inline cudaError_t describe_inputs(Params& params) {
  // Looked up at run time, so that the module loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;

  const Matmul& matmul = params.parts[0];
  const Staged& staged = params.staged;
  const cuuint64_t sizes[] = {cuuint64_t(staged.row_bytes),
                              cuuint64_t(matmul.x_stack() * matmul.m)};
  const cuuint64_t pitch = staged.pitch;
  const cuuint32_t box[] = {kLineBytes, cuuint32_t(params.geometry.tokens / params.geometry.peers)};
  const cuuint32_t unit_strides[] = {1, 1};
  const CUresult result =
      encode(&params.x, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<char*>(staged.x), sizes,
             &pitch, box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// `parts` share x, and each has a result of its own.
template <class Decoder>
cudaError_t run(const Matmul* parts, int count, const Staged& staged, const Plan& plan,
                const Device& device, cudaStream_t stream) {
  Params params{{}, staged, plan.wgmma, plan.wgmma_layout};
  for (int part = 0; part < kMaxParts; ++part) {
    params.first_columns[part] = params.columns;
    if (part >= count) continue;
    params.parts[part] = parts[part];
    params.columns += ceil_div(parts[part].weights.n, kChannels * plan.wgmma.peers);
  }
  if (auto error = describe_inputs(params)) return error;
  const LaunchShape shape{dim3(plan.wgmma.blocks), kThreads, plan.wgmma_layout.bytes,
                          plan.wgmma.cluster(), plan.follows_own_kernel()};
  return launch(select_kernel<Decoder>(plan), params, shape, device, stream);
}

}  // namespace jaxq::cuda::wgmma
