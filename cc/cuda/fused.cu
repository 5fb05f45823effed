// Launches a fused matmul, and the pass that norms its tokens if they are too many for the kernel.
#include "cuda/encoders.cuh"
#include "cuda/launch.cuh"
#include "cuda/norm.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kThreads = 32 * NormedInputs::kShares, kInputsPerBlock = 8 * kThreads;

// The grid's y is the token. Its first block finds the scale, and the others share out K.
__global__ void __launch_bounds__(kThreads)
    norm_kernel(JAXQ_GRID_CONSTANT const FusedProblem problem) {
  ptx::let_next_kernel_start();
  const NormedInputs x(problem.fused);
  const Staged& staged = problem.staged;
  const int token = blockIdx.y;
  if (blockIdx.x == 0) {
    __shared__ float shares[NormedInputs::kShares];
    const float share = x.squares(token, threadIdx.x / 32);
    if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = share;
    __syncthreads();
    if (threadIdx.x == 0) staged.token_scales[token] = x.token_scale(shares);
    return;
  }
  const int k = (blockIdx.x - 1) * kInputsPerBlock + 8 * threadIdx.x;
  float values[8];
  x.unpack(values, x.fetch(token, k));
  Encoder<Encoding::kBF16>::store(
      {const_cast<char*>(staged.x) + token * staged.pitch, k, 0, 2 * int64_t{k} < staged.row_bytes},
      values);
}

}  // namespace

cudaError_t launch_fused_matmul(const FusedMatmul& fused, const Plan& plan, void* workspace,
                                const Device& device, cudaStream_t stream) {
  const Matmul& first = fused.parts[0];
  const int64_t row_bytes = 2 * int64_t{first.weights.k};
  FusedProblem problem{{}, fused, static_cast<char*>(workspace)};
  if (!fused.norm.gain) {
    problem.staged = {static_cast<const char*>(first.x), row_bytes, row_bytes};
  } else if (!plan.encodes_inputs) {
    char* normed = static_cast<char*>(workspace);
    problem.staged = {normed, row_bytes, row_bytes,
                      reinterpret_cast<float*>(normed + first.m * row_bytes)};
    const dim3 grid(1 + ceil_div(first.weights.k, kInputsPerBlock), first.m);
    if (auto error = launch(norm_kernel, problem, {grid, kThreads}, device, stream)) return error;
  }
  return visit_decoder(first.weights.format, [&](auto tag) {
    return launch_fused<typename decltype(tag)::Type>(problem, plan, device, stream);
  });
}

}  // namespace jaxq::cuda
