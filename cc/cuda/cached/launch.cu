// Launches attention over a cache.
#include "cuda/cached/block.cuh"
#include "cuda/cached/launch.h"
#include "cuda/launch.cuh"

namespace jaxq::cuda::cached {
namespace {

constexpr int kAppendThreads = 128, kAppendedPerBlock = 8;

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
  Geometry g{0, 2, layout.slot_bytes(rows)};
  int64_t blocks = int64_t{problem.batch} * problem.kv_heads * problem.plan.tiles;
  // Bytes take more arithmetic, and so more warps, to keep up with the memory.
  const int wanted = device.multiprocessors * (layout.element_bytes == 1 ? 6 : 3) / 4;
  while (blocks < wanted && 1 << g.log_splits < problem.plan.max_parts) ++g.log_splits, blocks *= 2;
  // Blocks that share a multiprocessor fill each other's pauses, which is worth more than depth.
  const int room = device.shared_bytes / (blocks > device.multiprocessors ? 2 : 1) - 1024;
  if (layout.bytes(rows, g.depth) > room) g.depth = 1;
  const int end = layout.bytes(rows, g.depth);
  if (layout.teams() > 1 && end + layout.teams() * layout.records_bytes(rows) <= room)
    g.records = end;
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
    const int rows = problem.tokens * problem.group_heads;
    const LaunchShape shape{
        dim3(problem.batch, problem.kv_heads, problem.plan.tiles << g.log_splits), layout.threads(),
        layout.bytes(rows, g.depth) +
            (g.records ? layout.teams() * layout.records_bytes(rows) : 0)};
    return launch(function, {problem, g}, shape, device, stream);
  });
}

}  // namespace jaxq::cuda::cached
