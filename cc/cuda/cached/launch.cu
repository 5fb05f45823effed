// Launches attention over a cache.
#include "cuda/cached/block.cuh"
#include "cuda/cached/launch.h"
#include "cuda/launch.cuh"

namespace jaxq::cuda::cached {
namespace {

constexpr int kAppendedPerBlock = 8;
constexpr int kBlocksPerMultiprocessor = 8;  // In all. More would only find nothing to do.

template <class Element, int kDim, int kTileRows>
__global__ void __launch_bounds__(kThreads) kernel(JAXQ_GRID_CONSTANT const Params params) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(128) char shared[];
    Block<Element, kDim, kTileRows>(params, shared).run();
  }
}

JAXQ_INLINE int padded_dim(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

// For a long chunk, whose keys many tiles need.
template <class Element>
__global__ void __launch_bounds__(kThreads) append(JAXQ_GRID_CONSTANT const Problem problem) {
  const int blocks = ceil_div(problem.tokens, kAppendedPerBlock);
  const Head head(problem, blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kAppendedPerBlock;
  if (head.overflows()) return;
  bring_in<Element>(head, padded_dim(problem.head_dim), {}, nullptr,
                    {first, min(first + kAppendedPerBlock, head.new_tokens)});
}

template <class Element, int kTileRows>
auto select_size(int dim) {
  return dim == 64    ? kernel<Element, 64, kTileRows>
         : dim == 128 ? kernel<Element, 128, kTileRows>
                      : kernel<Element, 256, kTileRows>;
}

// The blocks for each tile. It is a power of two, so that they get equal shares of the parts.
int count_splits(const Plan& plan, int tiles, const Device& device) {
  int splits = 1;
  while (2 * splits * int64_t{tiles} <= kBlocksPerMultiprocessor * device.multiprocessors)
    splits *= 2;
  return std::min(splits, plan.max_parts);
}

// Blocks that share a multiprocessor fill each other's pauses, which is worth more than depth.
int choose_depth(const Layout& layout, int64_t blocks, const Device& device) {
  const int sharing = std::min<int64_t>(ceil_div(blocks, device.multiprocessors), 3);
  int depth = kMaxDepth;
  while (depth > 2 && sharing * (layout.bytes(depth) + 1024) > device.shared_bytes) --depth;
  return layout.bytes(depth) <= device.shared_bytes ? depth : 1;
}

}  // namespace

cudaError_t launch_cached_attention(const Problem& problem, const Device& device,
                                    cudaStream_t stream) {
  return visit_element(problem.format, [&](auto element) {
    using Element = decltype(element);
    const int heads = problem.batch * problem.kv_heads;
    if (problem.tokens > kMaxDecodeTokens) {
      const dim3 grid(heads * ceil_div(problem.tokens, kAppendedPerBlock));
      if (auto error = launch(append<Element>, problem, {grid, kThreads}, device, stream)) {
        return error;
      }
    }
    const Layout layout{padded_dim(problem.head_dim), Element::kBytes, problem.plan.tile_rows};
    const int tiles = heads * problem.plan.tiles;
    int splits = count_splits(problem.plan, tiles, device);
    int depth = choose_depth(layout, int64_t{tiles} * splits, device);
    const auto function = layout.tile_rows == kWarpRows
                              ? select_size<Element, kWarpRows>(layout.dim)
                              : select_size<Element, kWarps * kWarpRows>(layout.dim);
    return launch(function, {problem, depth}, {dim3(tiles, splits), kThreads, layout.bytes(depth)},
                  device, stream);
  });
}

}  // namespace jaxq::cuda::cached
