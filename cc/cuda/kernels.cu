// The matmul kernels of one decoder, which JAXQ_DECODER names.
#include "cuda/decode/launch.cuh"
#include "cuda/gemm/dp4a.cuh"
#include "cuda/gemm/mma_launch.cuh"
#include "cuda/gemm/wgmma_launch.cuh"

namespace jaxq::cuda {

template <class Decoder>
cudaError_t launch_gemm(const gemm::Params& params, const Plan& plan, const Device& device,
                        cudaStream_t stream) {
  return plan.kernel == Kernel::kWgmma ? wgmma::run<Decoder>(params, plan, device, stream)
                                       : mma::run<Decoder>(params, plan, device, stream);
}

template <class Decoder>
cudaError_t launch_tiled(const Problem& problem, const Plan& plan, const Device& device,
                         cudaStream_t stream) {
  if (plan.kernel == Kernel::kDecode) return decode::run<Decoder>(problem, plan, device, stream);
  if (plan.kernel == Kernel::kDp4a) return dp4a::run<Decoder>(problem, plan, device, stream);
  const auto params = gemm::params_of(&problem.matmul, 1, problem.staged, problem.exchange, plan);
  return launch_gemm<Decoder>(params, plan, device, stream);
}

template <class Decoder>
cudaError_t launch_fused(const FusedProblem& problem, const Plan& plan, const Device& device,
                         cudaStream_t stream) {
  if (plan.kernel == Kernel::kDecode) return decode::run<Decoder>(problem, plan, device, stream);
  const FusedMatmul& fused = problem.fused;
  const auto params =
      gemm::params_of(fused.parts, fused.count, problem.staged, problem.exchange, plan);
  return launch_gemm<Decoder>(params, plan, device, stream);
}

template cudaError_t launch_fused<JAXQ_DECODER>(const FusedProblem&, const Plan&, const Device&,
                                                cudaStream_t);
template cudaError_t launch_tiled<JAXQ_DECODER>(const Problem&, const Plan&, const Device&,
                                                cudaStream_t);

}  // namespace jaxq::cuda
