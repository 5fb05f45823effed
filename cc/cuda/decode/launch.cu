// Launches the decode kernel. Compiled once per format, which JAXQ_DECODER names.
#include "cuda/decode/kernel.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

using Function = void (*)(decode::Params);

template <class Decoder, class Operand, Span kSpan>
Function select_size(int64_t tokens) {
  return tokens <= 8 ? decode::kernel<Decoder, Operand, 1, kSpan>
                     : decode::kernel<Decoder, Operand, 2, kSpan>;
}

template <class Decoder>
Function select_kernel(const Plan& plan, int64_t tokens) {
  using E = Encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kSplitFloat, E::kInt8, E::kInt16, E::kE4m3InBF16>(
      plan.encoding, [&](auto tag) -> Function {
        using Operand = typename decltype(tag)::Type;
        if constexpr (takes<Decoder>(Operand::kActivations)) {
          if constexpr (std::is_same_v<typename Operand::Sum, int>) {
            if (plan.span == Span::kAll) return select_size<Decoder, Operand, Span::kAll>(tokens);
          }
          if (plan.span == Span::kSmall) return select_size<Decoder, Operand, Span::kSmall>(tokens);
          return select_size<Decoder, Operand, Span::kScaled>(tokens);
        }
        return nullptr;
      });
}

}  // namespace

template <class Decoder>
cudaError_t launch_decode(const Problem& problem, const Plan& plan, const Device& device,
                          cudaStream_t stream) {
  const Matmul& matmul = problem.matmul;
  const decode::Geometry& g = plan.decode;
  const dim3 grid(ceil_div(matmul.weights.n_tiles, g.rows) << g.log_cluster, matmul.x_stack(),
                  count_batches(matmul, decode::kMaxTokens));
  const LaunchShape shape{grid, 32 * g.warps(), plan.decode_layout.bytes,
                          device.architecture >= 90 ? 1 << g.log_cluster : 0,
                          plan.workspace_per_token > 0};
  return launch(select_kernel<Decoder>(plan, matmul.m), {problem, g, plan.decode_layout}, shape,
                device, stream);
}

template cudaError_t launch_decode<JAXQ_DECODER>(const Problem&, const Plan&, const Device&,
                                                 cudaStream_t);

}  // namespace jaxq::cuda
