// Launches the mma.sync GEMM. Compiled once per format, which JAXQ_DECODER names.
#include "cuda/gemm/mma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

struct Variant {
  void (*function)(Problem);
  int shared_bytes;
};

template <class Decoder, class Operand, Span kSpan>
Variant variant() {
  using Stage = mma::Stage<Decoder, Operand, kSpan>;
  return {mma::kernel<Decoder, Operand, kSpan>, Stage::kDepth * Stage::kBytes};
}

template <class Decoder>
Variant select_variant(const Plan& plan) {
  using E = Encoding;
  const E encoding = plan.encoding == E::kScaledF16 ? E::kF16 : plan.encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kInt8, E::kInt16, E::kInt4, E::kE4m3, E::kE4m3InBF16>(
      encoding, [&](auto tag) -> Variant {
        using Operand = typename decltype(tag)::Type;
        if constexpr (takes<Decoder>(Operand::kActivations)) {
          if constexpr (Operand::kActivations != Activations::kFp8) {
            if (plan.span == Span::kAll) return variant<Decoder, Operand, Span::kAll>();
          }
          if constexpr (Operand::kQuantized && Operand::kMmaK <= 32) {
            if (plan.span == Span::kSmall) return variant<Decoder, Operand, Span::kSmall>();
          }
          if constexpr (Operand::kQuantized) return variant<Decoder, Operand, Span::kScaled>();
        }
        return {};
      });
}

}  // namespace

template <class Decoder>
cudaError_t launch_mma(const Problem& problem, const Plan& plan, const Device& device,
                       cudaStream_t stream) {
  const Weights& w = problem.matmul.weights;
  const dim3 grid(count_batches(problem.matmul, mma::kTokens) * ceil_div(w.n_tiles, mma::kRows),
                  problem.matmul.x_stack());
  const auto [function, shared_bytes] = select_variant<Decoder>(plan);
  return launch(function, problem, {grid, mma::kThreads, shared_bytes}, device, stream);
}

template cudaError_t launch_mma<JAXQ_DECODER>(const Problem&, const Plan&, const Device&,
                                              cudaStream_t);

}  // namespace jaxq::cuda
