// Launches the decode kernel. Compiled once per format, which JAXQ_FORMAT names.
#include "cuda/decode/kernel.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

using DecodeKernel = void (*)(decode::Params);

template <class Format, class Operand>
DecodeKernel select_kernel(const decode::Footprint& footprint) {
  using decode::kernel, decode::kStepK;
  if (footprint.spans == 1) {
    return footprint.tokens <= 8 ? kernel<Format, Operand, 1, kStepK>
                                 : kernel<Format, Operand, 2, kStepK>;
  }
  return footprint.tokens <= 8 ? kernel<Format, Operand, 1, 32> : kernel<Format, Operand, 2, 32>;
}

}  // namespace

template <class Format>
cudaError_t launch_decode(const Matmul& matmul, const Plan& plan, const Device& device,
                          cudaStream_t stream) {
  const DecodeKernel kernel =
      matmul.x_dtype == DType::kBF16  ? select_kernel<Format, Native<bf16>>(plan.footprint)
      : matmul.x_dtype == DType::kF16 ? select_kernel<Format, Native<half>>(plan.footprint)
                                      : select_kernel<Format, SplitFloat>(plan.footprint);
  const decode::Geometry& g = plan.decode;
  const decode::Layout layout(g, plan.footprint);
  const int blocks = ceil_div(matmul.weights.n_tiles, g.rows) << g.log_cluster;
  return for_each_part(matmul, [&](const Matmul& part) {
    const LaunchShape shape{dim3(blocks, part.weights.stack), 32 * g.warps(), layout.bytes,
                            device.architecture >= 90 ? 1 << g.log_cluster : 0};
    return launch(kernel, {part, g, layout}, shape, device, stream);
  });
}

template cudaError_t launch_decode<JAXQ_FORMAT>(const Matmul&, const Plan&, const Device&,
                                                cudaStream_t);

}  // namespace jaxq::cuda
