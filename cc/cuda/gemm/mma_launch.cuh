// Launches the mma.sync GEMM.
#pragma once

#include "cuda/gemm/mma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::mma {

struct Variant {
  void (*function)(Problem);
  int shared_bytes;
};

template <class Decoder, class Encoder, Span kSpan>
Variant variant() {
  using S = Stage<Decoder, Encoder, kSpan>;
  return {kernel<Decoder, Encoder, kSpan>, S::kDepth * S::kBytes};
}

template <class Decoder>
Variant select_variant(const Plan& plan) {
  using E = Encoding;
  const E encoding = plan.encoding == E::kScaledF16 ? E::kF16 : plan.encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kInt8, E::kInt16, E::kInt4, E::kE4m3, E::kE4m3InBF16>(
      encoding, [&](auto tag) -> Variant {
        using Encoder = typename decltype(tag)::Type;
        if constexpr (takes<Decoder>(Encoder::kActivations)) {
          if constexpr (Encoder::kActivations != Activations::kFp8) {
            if (plan.span == Span::kAll) return variant<Decoder, Encoder, Span::kAll>();
          }
          if constexpr (Encoder::kQuantized && Encoder::kMmaK <= 32) {
            if (plan.span == Span::kSmall) return variant<Decoder, Encoder, Span::kSmall>();
          }
          if constexpr (Encoder::kQuantized) return variant<Decoder, Encoder, Span::kScaled>();
        }
        return {};
      });
}

template <class Decoder>
cudaError_t run(const Problem& problem, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const Weights& w = problem.matmul.weights;
  const dim3 grid(count_batches(problem.matmul, kTokens) * ceil_div(w.n_tiles, kRows),
                  problem.matmul.x_stack());
  const auto [function, shared_bytes] = select_variant<Decoder>(plan);
  return launch(function, problem, {grid, kThreads, shared_bytes}, device, stream);
}

}  // namespace jaxq::cuda::mma
