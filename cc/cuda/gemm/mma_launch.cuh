// Launches the mma.sync GEMM.
#pragma once

#include "cuda/gemm/mma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::mma {

using Function = void (*)(gemm::Params);

template <class Decoder>
Function select_kernel(const Plan& plan) {
  using E = Encoding;
  const E encoding = plan.encoding == E::kScaledF16 ? E::kF16 : plan.encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kInt8, E::kInt16, E::kInt4, E::kE4m3, E::kE4m3InBF16>(
      encoding, [&](auto tag) -> Function {
        using Encoder = typename decltype(tag)::Type;
        if constexpr (takes<Decoder>(Encoder::kActivations)) {
          if constexpr (!Encoder::kQuantized) {
            if (plan.gemm.shape == kOneChunkShape)
              return kernel<Decoder, Encoder, Span::kAll, kOneChunkShape>;
          }
          if constexpr (Encoder::kActivations != Activations::kFp8) {
            if (plan.span == Span::kAll) return kernel<Decoder, Encoder, Span::kAll>;
          }
          if constexpr (Encoder::kQuantized && Encoder::kMmaK <= 32) {
            if (plan.span == Span::kSmall) return kernel<Decoder, Encoder, Span::kSmall>;
          }
          if constexpr (Encoder::kQuantized) return kernel<Decoder, Encoder, Span::kScaled>;
        }
        return nullptr;
      });
}

template <class Decoder>
cudaError_t run(const gemm::Params& params, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const LaunchShape shape{dim3(plan.gemm.blocks), kThreads, plan.gemm_layout.bytes};
  return launch(select_kernel<Decoder>(plan), params, shape, device, stream);
}

}  // namespace jaxq::cuda::mma
