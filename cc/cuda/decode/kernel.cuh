// The matmul for up to 16 tokens, which is bound by reading the weights.
//
// Weights are the A operand of mma.sync and tokens its B operand. Loader warps stream both through
// a ring in shared memory, so a full memory queue never stalls a warp that has arithmetic to do.
// Each consumer warp sums one slice of K for 16 channels, and the slices are added in a fixed
// order by one block of the cluster. There is no workspace and no second launch.
#pragma once

#include "cuda/decode/loaders.cuh"
#include "cuda/decode/reducer.cuh"
#include "cuda/operands.cuh"
#include "cuda/ptx/mma.cuh"

namespace jaxq::cuda::decode {

// kTokenTiles: tiles of 8 tokens. kSpanK: inputs that are summed before a scale is applied.
template <class Format, class Operand, int kTokenTiles, int kSpanK>
class Consumer {
  using Element = typename Operand::Element;
  using Sums = float[kTokenTiles][4];  // An mma result: channels 2g + {0, 1}, tokens 2t + {0, 1}.

  static constexpr int kSpans = kStepK / kSpanK, kTiles = kStepK / Format::kTileK;
  static constexpr int kTileBytes = 4 * Format::kTileWords;
  static constexpr int kChunkK = 32 / Operand::kBytes * 2;  // What one ldmatrix brings.
  static_assert(kStepK % Format::kTileK == 0, "a step is made of whole tiles");
  static_assert(kSpanK == 32 || kSpanK == kStepK, "a span is the smallest group, or a step");

 public:
  __device__ Consumer(const Block& block, int index)
      : block_(block),
        lane_(threadIdx.x % 32),
        slice_(index & ((1 << block.geometry.log_local_slices()) - 1)),
        row_(index >> block.geometry.log_local_slices()) {}

  __device__ void run() {
    const Reducer<kTokenTiles> reducer(block_, row_, slice_);
    Sums totals = {};
    Ring ring = block_.ring();
#pragma unroll 1
    for (int step = 0; step < block_.steps; ++step, ring.advance()) {
      ring.wait_full();
      accumulate(totals, block_.address(block_.stage(ring)));
      ring.release();
    }
    reducer.finish(totals);
  }

 private:
  __device__ void accumulate(Sums& totals, uint32_t stage) const {
    const Weights& w = block_.weights;
    const int rows = block_.geometry.rows;
    uint32_t words[kTiles * Format::kVectors * 4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t first = stage + ((slice_ * kTiles + tile) * rows + row_) * kTileBytes;
#pragma unroll
      for (int v = 0; v < Format::kVectors; ++v) {
        ptx::load_vector(words + (tile * Format::kVectors + v) * 4, first + 512 * v + 16 * lane_);
      }
    }

    // The float16 scales or zeros of this lane's two channels.
    auto per_group = [&](int offset, int span) {
      const int row = (slice_ * kSpans + span) * rows + row_;
      return ptx::load_word(stage + offset + row * Layout::kScaleBytes + lane_ / 4 * 4);
    };
    auto scales = [&](int span) {
      return unpack_halves(w.group_scales ? per_group(block_.layout.scales, span) : kOnes<half>);
    };

#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      add_span(totals, stage, span, scales(span), [&](uint32_t(&a)[4], int fragment) {
        decode_fragment<Format, Element>(a, words, fragment);
      });
    }
    if (!w.zeros) return;

    // A fractional zero cannot come off the codes exactly, so take off zero * sum(x).
#pragma unroll 1
    for (int span = 0; span < kSpans; ++span) {
      const float2 scale = scales(span), zero = unpack_halves(per_group(block_.layout.zeros, span));
      add_span(totals, stage, span, {-zero.x * scale.x, -zero.y * scale.y},
               [](uint32_t(&a)[4], int) { a[0] = a[1] = a[2] = a[3] = kOnes<Element>; });
    }
  }

  // totals += factor * (A @ x) over one span, where make_a gives the step's fragments of A.
  template <class MakeA>
  __device__ void add_span(Sums& totals, uint32_t stage, int span, float2 factor,
                           MakeA make_a) const {
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < kSpanK / kChunkK; ++i) {
      const int chunk = span * (kSpanK / kChunkK) + i;
      uint32_t a[2][4];
      make_a(a[0], 2 * chunk);
      make_a(a[1], 2 * chunk + 1);
#pragma unroll
      for (int plane = 0; plane < Operand::kPlanes; ++plane) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          uint32_t b[4];
          ptx::load_matrices(b, stage + x_row(tile, plane) + 64 * chunk);
          ptx::mma<Element>(sums[tile], a[0], b[0], b[1]);
          ptx::mma<Element>(sums[tile], a[1], b[2], b[3]);
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[tile][i] = fmaf(i < 2 ? factor.x : factor.y, sums[tile][i], totals[tile][i]);
      }
    }
  }

  // Where this lane points ldmatrix. The last token stands in for missing ones.
  __device__ int x_row(int tile, int plane) const {
    const int token = min(8 * tile + lane_ % 8, block_.tokens - 1);
    const int input = plane * block_.stage_inputs() + slice_ * kStepK;
    return block_.layout.x + token * block_.layout.x_pitch + input * Operand::kBytes +
           lane_ / 8 * 16;
  }

  const Block& block_;
  const int lane_;
  const int slice_;  // Among this block's.
  const int row_;    // Among this cluster's.
};

// All but the first stage's full barrier.
__device__ __forceinline__ void init_other_barriers(const Block& block) {
#pragma unroll 1
  for (Ring ring = block.ring(); ring.slot < ring.depth; ++ring.slot) {
    if (ring.slot > 0) ptx::init_barrier(ring.full(), kFillsPerStage);
    ptx::init_barrier(ring.empty(), block.geometry.consumers());
  }
  if constexpr (kHasClusters) expect_partials(block);
  ptx::publish_barriers();
}

// Every warp passes here once, and may then use the barriers.
__device__ __forceinline__ void meet() {
  __syncwarp();
  ptx::sync_warps(0, blockDim.x / 32);
  if constexpr (kHasClusters) ptx::cluster_arrive_relaxed();
}

template <class Format, class Operand, int kTokenTiles, int kSpanK>
__global__ void __launch_bounds__(32 * kMaxWarps) kernel(const __grid_constant__ Params params) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(128) char shared[];
    const Geometry& g = params.geometry;
    const int warp = ptx::warp_index();

    // Memory idles until the first request, so the other warps keep out of warp 0's way till then.
    if (warp == 0) {
      const Block block(params, shared);
      if (ptx::elect_one()) {
        ptx::init_barrier(block.ring().full(), kFillsPerStage);
        ptx::publish_barriers();
      }
      __syncwarp();
      CodeLoader<Format> codes(block);
      codes.load(0);
      meet();
#pragma unroll 1
      for (int step = 1; step < block.steps; ++step) codes.load(step);
      ptx::wait_all_copies();
      return;
    }
    if (warp == g.loaders + 1 && ptx::elect_one()) init_other_barriers(Block(params, shared));
    meet();

    const Block block(params, shared);
    if (warp <= g.loaders) {
      load_inputs_and_scales<Operand, kSpanK>(block, warp - 1);
    } else {
      Consumer<Format, Operand, kTokenTiles, kSpanK>(block, warp - 1 - g.loaders).run();
    }
  }
}

}  // namespace jaxq::cuda::decode
