// Launches the wgmma kernel.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/gemm/wgmma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::wgmma {

using Function = void (*)(Params);

template <class Decoder, class Encoder, Span kSpan, int kShape = 0>
Function select_shape(int shape) {
  if constexpr (kShape < std::size(kShapes)) {
    constexpr bool kIsBF16 = std::is_same_v<typename Encoder::Element, bf16>;
    if constexpr (has_shape(kShape, kIsBF16, kSpan)) {
      if (shape == kShape) return kernel<Decoder, Encoder, kShape, kSpan>;
    }
    return select_shape<Decoder, Encoder, kSpan, kShape + 1>(shape);
  }
  return nullptr;
}

template <class Decoder>
Function select_kernel(const Plan& plan) {
  using E = Encoding;
  const int shape = plan.gemm.shape;
  const E encoding = plan.encoding == E::kScaledF16 ? E::kF16 : plan.encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kInt8, E::kE4m3>(encoding, [&](auto tag) -> Function {
    using Encoder = typename decltype(tag)::Type;
    constexpr Span kUnscaled =
        Encoder::kActivations == Activations::kFp8 ? Span::kPlain : Span::kAll;
    if constexpr (takes<Decoder>(Encoder::kActivations)) {
      if constexpr (Encoder::kQuantized) {
        if (plan.span == Span::kScaled) return select_shape<Decoder, Encoder, Span::kScaled>(shape);
        if (plan.span == Span::kSmall) return select_shape<Decoder, Encoder, Span::kSmall>(shape);
      }
      return select_shape<Decoder, Encoder, kUnscaled>(shape);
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
  const cuuint32_t box[] = {kLineBytes, cuuint32_t(params.geometry.box_tokens)};
  const cuuint32_t unit_strides[] = {1, 1};
  const CUresult result =
      encode(&params.x, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<char*>(staged.x), sizes,
             &pitch, box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Decoder>
cudaError_t run(const gemm::Params& shared_params, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const gemm::Geometry& g = plan.gemm;
  Params params{shared_params};
  if (auto error = describe_inputs(params)) return error;
  const LaunchShape shape{dim3(g.blocks), g.threads, plan.gemm_layout.bytes,
                          g.peers > 1 ? g.peers : 0, plan.follows_own_kernel()};
  return launch(select_kernel<Decoder>(plan), params, shape, device, stream);
}

}  // namespace jaxq::cuda::wgmma
