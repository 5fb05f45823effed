// Launches the wgmma kernel.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/gemm/wgmma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::wgmma {

using Function = void (*)(Params);

template <class Decoder, class Encoder, Span kSpan>
Function select_size(int tokens) {
  if constexpr (kSpan != Span::kSmall) {
    if (tokens == kTallTokens) return kernel<Decoder, Encoder, kTallTokens, kSpan>;
  }
  return kernel<Decoder, Encoder, kWideTokens, kSpan>;
}

template <class Decoder>
Function select_kernel(const Plan& plan) {
  using E = Encoding;
  const int tokens = plan.gemm.tokens;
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

// A matrix for the copy engine. Widths count elements.
struct Boxes {
  CUtensorMapDataType type;
  const void* address;
  cuuint64_t sizes[2], pitch;
  cuuint32_t box[2];
  CUtensorMapSwizzle swizzle;
};

inline cudaError_t describe(CUtensorMap& map, const Boxes& boxes) {
  // Looked up at run time, so that the module loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;

  const cuuint32_t unit_strides[] = {1, 1};
  const CUresult result =
      encode(&map, boxes.type, 2, const_cast<void*>(boxes.address), boxes.sizes, &boxes.pitch,
             boxes.box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, boxes.swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

inline cudaError_t describe_inputs_and_result(Params& params) {
  gemm::Geometry& g = params.geometry;
  const Matmul& matmul = params.parts[0];
  const Staged& staged = params.staged;
  const cuuint64_t tokens = matmul.x_stack() * matmul.m, n = matmul.weights.n;
  // Ragged batches are often short, and then load only the chunks that they have.
  params.box_tokens = matmul.group_sizes ? gemm::kChunkTokens : g.tokens / g.peers;
  const Boxes x{CU_TENSOR_MAP_DATA_TYPE_UINT8, staged.x, {cuuint64_t(staged.row_bytes), tokens}, cuuint64_t(staged.pitch), {kLineBytes, cuuint32_t(params.box_tokens)}, CU_TENSOR_MAP_SWIZZLE_128B};
  if (auto error = describe(params.x, x)) return error;

  if (matmul.out_dtype == DType::kF32 || (2 * n | uintptr_t(matmul.out)) % 16) g.outbox_chunks = 0;
  if (g.outbox_chunks == 0) return cudaSuccess;
  return describe(params.out, {CU_TENSOR_MAP_DATA_TYPE_UINT16, matmul.out, {n, tokens}, 2 * n, {kTileN, gemm::kChunkTokens}, CU_TENSOR_MAP_SWIZZLE_NONE});
}

template <class Decoder>
cudaError_t run(const gemm::Params& shared_params, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const gemm::Geometry& g = plan.gemm;
  Params params{shared_params};
  if (auto error = describe_inputs_and_result(params)) return error;
  const LaunchShape shape{dim3(g.blocks), g.threads, plan.gemm_layout.bytes,
                          g.peers > 1 ? g.peers : 0, plan.follows_own_kernel()};
  return launch(select_kernel<Decoder>(plan), params, shape, device, stream);
}

}  // namespace jaxq::cuda::wgmma
