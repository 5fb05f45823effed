// Launches attention over a cache.
#include "cuda/cached/block.cuh"
#include "cuda/cached/launch.h"
#include "cuda/launch.cuh"

namespace jaxq::cuda::cached {
namespace {

constexpr int kAppendThreads = 128, kAppendedPerBlock = 8;
constexpr int kManyParts = 4;  // For one block. With fewer, a deeper ring only delays the start.

template <class Element, int kDim, int kTileRows>
__global__ void __launch_bounds__(Layout{kDim, Element::kBytes, kTileRows}.threads(), 2)
    kernel(JAXQ_GRID_CONSTANT const Params params) {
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
__global__ void __launch_bounds__(kAppendThreads) append(JAXQ_GRID_CONSTANT const Problem problem) {
  const int blocks = ceil_div(problem.tokens, kAppendedPerBlock);
  const Head head(problem, blockIdx.x / blocks, blockIdx.y);
  const int first = blockIdx.x % blocks * kAppendedPerBlock;
  if (head.overflows()) return;
  bring_in<Element>(head, padded_dim(problem.head_dim), {}, nullptr,
                    {first, min(first + kAppendedPerBlock, head.new_tokens)}, [] {});
}

template <class Element, int kTileRows>
auto select_size(int dim) {
  return dim == 64    ? kernel<Element, 64, kTileRows>
         : dim == 128 ? kernel<Element, 128, kTileRows>
                      : kernel<Element, 256, kTileRows>;
}

Geometry choose_geometry(const Problem& problem, const Layout& layout, const Device& device) {
  const int rows = problem.tokens * problem.group_heads;
  // Keys that only one tile reads should not push anything else out of L2.
  const auto reuse = problem.plan.tiles == 1 ? ptx::Reuse::kOnce : ptx::Reuse::kNormal;
  Geometry g{0, 2, layout.slot_bytes(rows), reuse};
  int64_t blocks = int64_t{problem.batch} * problem.kv_heads * problem.plan.tiles;
  const int wanted = device.multiprocessors * 3 / 4;
  while (blocks < wanted && 1 << g.log_splits < problem.plan.max_parts) ++g.log_splits, blocks *= 2;
  // Blocks that share a multiprocessor fill each other's pauses, which is worth more than depth.
  const int sharing = blocks > device.multiprocessors ? 2 : 1;
  // The end of a part keeps a slot empty, and one slab of bytes is then too little in flight.
  const bool many_parts = problem.plan.max_parts >> g.log_splits >= kManyParts;
  if (sharing == 1 && many_parts && layout.element_bytes == 1 && layout.teams() > 1) g.depth = 3;
  while (g.depth > 1 && sharing * (layout.bytes(rows, g.depth) + 1024) > device.shared_bytes) {
    --g.depth;
  }
  return g;
}

}  // namespace

cudaError_t launch_cached_attention(const Problem& problem, const Device& device,
                                    cudaStream_t stream) {
  return visit_element(problem.format, [&](auto element) {
    using Element = decltype(element);
    if (problem.tokens > kMaxDecodeTokens) {
      const dim3 grid(problem.batch * ceil_div(problem.tokens, kAppendedPerBlock),
                      problem.kv_heads);
      if (auto error = launch(append<Element>, problem, {grid, kAppendThreads}, device, stream)) {
        return error;
      }
    }
    const Layout layout{padded_dim(problem.head_dim), Element::kBytes, problem.plan.tile_rows};
    const Geometry g = choose_geometry(problem, layout, device);
    const auto function = layout.tile_rows == kWarpRows
                              ? select_size<Element, kWarpRows>(layout.dim)
                              : select_size<Element, kLargeTileRows>(layout.dim);
    const LaunchShape shape{
        dim3(problem.batch, problem.kv_heads, problem.plan.tiles << g.log_splits), layout.threads(),
        layout.bytes(problem.tokens * problem.group_heads, g.depth)};
    return launch(function, {problem, g}, shape, device, stream);
  });
}

}  // namespace jaxq::cuda::cached
