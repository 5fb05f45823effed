// Launches attention.
#include "cuda/attention/launch.h"
#include "cuda/attention/mma.cuh"
#include "cuda/attention/wgmma.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::attention {
namespace {

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  if constexpr (Block::kCompiles) {
    extern __shared__ __align__(128) char shared[];
    Block::run(problem, ptx::shared_address(shared));
  }
}

template <template <int, class> class BlockFor>
cudaError_t launch_blocks(const Problem& problem, const Device& device, cudaStream_t stream) {
  auto run = [&](auto block) {
    using Block = decltype(block);
    const dim3 grid = attention_grid(problem, Block::kQueries);
    return launch(kernel<Block>, problem,
                  {grid, Block::kThreads, Block::kSharedBytes, 0, problem.keys > 0}, device,
                  stream);
  };
  const auto [head_dim, value_bytes] = problem.plan.tile;
  if (head_dim == 64)
    return value_bytes == 1 ? run(BlockFor<64, e4m3>{}) : run(BlockFor<64, half>{});
  return value_bytes == 1 ? run(BlockFor<128, e4m3>{}) : run(BlockFor<128, half>{});
}

}  // namespace

cudaError_t launch_attention(const Problem& problem, const Device& device, cudaStream_t stream) {
  if (problem.keys > 0) {
    if (auto error = prepare(problem, device, stream)) return error;
  }
  return problem.plan.kernel == Kernel::kWgmma ? launch_blocks<WgmmaBlock>(problem, device, stream)
                                               : launch_blocks<MmaBlock>(problem, device, stream);
}

}  // namespace jaxq::cuda::attention
