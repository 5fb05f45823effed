// The GEMM for Hopper.
//
// A block multiplies 128 channels by up to 256 tokens. Two warpgroups decode their weights in
// registers, as the A operand of wgmma, while the copy engine brings codes and activations into a
// ring. With many tiles, blocks are persistent, and pairs of them share each copy of x. With few,
// the blocks of a cluster split K, and add up their sums through shared memory.
#pragma once

#include "cuda/fragments.cuh"
#include "cuda/gemm/output.cuh"
#include "cuda/gemm/wgmma_loaders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace jaxq::cuda::wgmma {

constexpr int kConsumerThreads = 32 * kRows, kThreads = 128 + kConsumerThreads;

template <class Operand>
constexpr int kStageK = 8 * kStageBytes / Operand::kBits;

template <class Format, class Operand, int kTokens, Span kSpan>
class Consumer {
  using Element = typename Operand::Element;
  using StageCodes = Codes<Format, Operand, kStageK<Operand>>;
  static constexpr int kTiles = kTokens / 8, kSteps = 4;  // A step is one wgmma.
  using Total = std::conditional_t<kSpan == Span::kAll, typename Operand::Sum, float>;
  using Totals = Total[kTiles][4];
  using Fragments = uint32_t[kSteps][4];
  static_assert(Operand::kPlanes == 1, "wgmma takes one plane of activations");
  static_assert(Operand::kBits == 8 || kSpan == Span::kAll, "16-bit weights carry their scales");

 public:
  __device__ Consumer(const Block<kStageK<Operand>>& block, int row)
      : block_(block),
        weights_(block.params.problem.matmul.weights),
        layout_(block.params.layout),
        row_(row),
        ring_(block.ring()) {}

  __device__ void run(const Tile& tile) {
    float factor = 1.0f / StageCodes::factor();
    if constexpr (Operand::kBits == 16) factor = Dequantizer<Element>::rest(weights_);
    const int channel = (tile.first_row + row_) * kTileN + threadIdx.x % 32 / 4 * 2;
    const gemm::Output<kTokens> output(block_.params.problem, tile.matrix, tile.first_token,
                                       channel, factor);
    Totals totals = {};
    if constexpr (kSpan == Span::kAll) {
      sum_directly(totals);
    } else {
      sum_by_spans(totals);
    }
    if constexpr (kTokens <= 128) {
      if (block_.params.geometry.split > 1) return add_up_and_write(totals, output);
    }
    output.template write<kTiles>([&](int j, int i) { return float(totals[j][i]); });
  }

  // Returns once every peer has released every stage.
  __device__ void wait_for_peers() {
    for (int i = 0; i < ring_.depth; ++i, ring_.advance()) ring_.wait_empty();
  }

 private:
  // One stage is decoded while the tensor cores work on the one before.
  __device__ void sum_directly(Totals& totals) {
    Fragments even, odd;
    uint32_t previous = 0;
    auto issue = [&](Fragments& a) {
      const uint32_t stage = decode(a);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::wgmma<Element>(totals, a[step], ptx::swizzled_rows(stage) + 2 * step, true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (previous) release(previous);
      previous = ring_.empty();
      ring_.advance();
    };

    ptx::pin(totals);
    int stages = block_.end_stage - block_.first_stage;
#pragma unroll 1
    for (; stages >= 2; stages -= 2) issue(even), issue(odd);
    if (stages) issue(even);
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    release(previous);
  }

  // One warpgroup adds to its totals while the other has the tensor cores.
  __device__ void sum_by_spans(Totals& totals) {
    constexpr int kSpanSteps = kSpan == Span::kSmall ? 1 : kSteps;
#pragma unroll 1
    for (int s = block_.first_stage; s < block_.end_stage; ++s, ring_.advance()) {
      Fragments a;
      const uint32_t stage = decode(a);
      auto scales = [&](int step) {
        const int group = step * Operand::kMmaK >> weights_.group_shift;
        const uint32_t tokens = stage + layout_.x_scales + 4 * group * kTokens;
        return SpanScales{group_scales(weights_, per_group(stage + layout_.scales, step)),
                          weights_.group_scales ? tokens : 0};
      };
#pragma unroll
      for (int step = 0; step < kSteps; step += kSpanSteps) {
        add_span<kSpanSteps>(totals, a + step, stage, step, [&] { return scales(step); });
      }
      if (kSpan != Span::kPlain && weights_.zeros) {
#pragma unroll
        for (auto& fragment : a) StageCodes::ones(fragment);
#pragma unroll 1
        for (int step = 0; step < kSteps; step += kSpanSteps) {
          add_span<kSpanSteps>(totals, a, stage, step, [&] {
            return scales(step).for_zeros(per_group(stage + layout_.zeros, step));
          });
        }
      }
      release(ring_.empty());
    }
  }

  // By parts of at most 128 tokens, since registers must hold their sums beside the totals.
  template <int kSpanSteps, class Scales>
  __device__ void add_span(Totals& totals, const uint32_t (*a)[4], uint32_t stage, int first_step,
                           Scales make_scales) const {
    constexpr int kPart = kTiles < 16 ? kTiles : 16;
#pragma unroll
    for (int first = 0; first < kTiles; first += kPart) {
      typename Operand::Sum sums[kPart][4];
      const uint64_t b = ptx::swizzled_rows(stage + 8 * first * kStageBytes) + 2 * first_step;
      ptx::pin(sums);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSpanSteps; ++i) ptx::wgmma<Element>(sums, a[i], b + 2 * i, i > 0);
      ptx::wgmma_commit();
      SpanScales scales;
      if constexpr (kSpan != Span::kPlain) scales = make_scales();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
#pragma unroll
      for (int j = 0; j < kPart; ++j) {
        if constexpr (kSpan == Span::kPlain) {
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[first + j][i] += sums[j][i];
        } else {
          scales.add_tile(totals[first + j], first + j, [&](int i) { return sums[j][i]; });
        }
      }
    }
  }

  // Waits for the next stage, and returns its address.
  __device__ uint32_t decode(Fragments& a) const {
    const uint32_t stage = block_.stage(ring_);
    ring_.wait_full();
    const StageCodes codes(stage + layout_.codes + row_ * StageCodes::kTileBytes,
                           kRows * StageCodes::kTileBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) codes.fragment(a[step], step);
    if constexpr (Operand::kBits == 16) {
      auto dequantize = [&](auto count, int step) {
        Dequantizer<Element>::template apply<count.value>(a + step, weights_,
                                                          per_group(stage + layout_.scales, step),
                                                          per_group(stage + layout_.zeros, step));
      };
      if (weights_.group_shift > 5) {
        dequantize(std::integral_constant<int, 4>{}, 0);
      } else {
        dequantize(std::integral_constant<int, 2>{}, 0);
        dequantize(std::integral_constant<int, 2>{}, 2);
      }
    }
    return stage;
  }

  // The address of this lane's two scales or zeros for a step.
  __device__ uint32_t per_group(uint32_t values, int step) const {
    const int group = step * Operand::kMmaK >> weights_.group_shift;
    return values + group * Layout::kScaleBytes + row_ * 2 * kTileN + threadIdx.x % 32 / 4 * 4;
  }

  // A stage is free once every peer has read its copy.
  __device__ void release(uint32_t empty) const {
    const int lane = threadIdx.x % 32, peers = block_.params.geometry.peers;
    __syncwarp();
    if (lane < peers) ptx::arrive_in_cluster(ptx::in_block(empty, peers > 1 ? lane : block_.rank));
  }

  // Tile j of 8 tokens goes to block j % split, which adds up the ranks' sums in order.
  __device__ void add_up_and_write(const Totals& totals, const gemm::Output<kTokens>& output) const {
    const int split = block_.params.geometry.split;
    constexpr int kSlotBytes = 16 * kConsumerThreads;
    const uint32_t slots = block_.shared + layout_.partials + 16 * (32 * row_ + threadIdx.x % 32);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const int owner = j & (split - 1);
      ptx::send(ptx::in_block(slots + (j - owner + block_.rank) * kSlotBytes, owner),
                bit_cast<uint4>(totals[j]), ptx::in_block(block_.sum_barrier(), owner));
    }
    ptx::wait_barrier(block_.sum_barrier(), 0);

    constexpr int kAtOnce = kTiles / 4;
#pragma unroll 1
    for (int first = 0; first < kTiles; first += kAtOnce * split) {
      Total sums[kAtOnce][4] = {};
#pragma unroll 2
      for (int rank = 0; rank < split; ++rank) {
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          uint32_t words[4];
          ptx::load_vector(words, slots + (first + j * split + rank) * kSlotBytes);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[j][i] += bit_cast<Total>(words[i]);
        }
      }
      output.template write<kAtOnce>([&](int j, int i) { return float(sums[j][i]); },
                                     first + block_.rank, split);
    }
  }

  const Block<kStageK<Operand>>& block_;
  const Weights& weights_;
  const Layout& layout_;
  const int row_;
  Ring ring_;
};

template <class Format, class Operand, int kTokens, Span kSpan>
__global__ void __launch_bounds__(kThreads, 1) kernel(JAXQ_GRID_CONSTANT const Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  constexpr int kInputs = kStageK<Operand>;
  const Block<kInputs> block(params, ptx::shared_address(shared));
  const Geometry& g = params.geometry;
  const int warp = ptx::warp_index();

  if (ptx::elect_one()) {
    if (warp == 0) ptx::prefetch_tensor_map(&params.x);
    // Each initialization stalls, so the warps share them out.
    Ring ring = block.ring();
    for (ring.slot = warp; ring.slot < ring.depth; ring.slot += kThreads / 32) {
      ptx::init_barrier(ring.full(), kLoaders);
      ptx::init_barrier(ring.empty(), kRows * g.peers);
    }
    if (warp == kThreads / 32 - 1) {
      ptx::init_barrier(block.sum_barrier(), 1);
      ptx::arrive_expecting(block.sum_barrier(), 4 * kTokens * kChannels);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::cluster_arrive_relaxed();

  if (warp < 4) {
    ptx::give_up_registers<40>();
    // Weights need no other block, so they set off before the cluster has met.
    if (warp == 0 && ptx::elect_one()) load_weights<Format, kInputs, kTokens>(block);
    if (warp == 1) {
      if (g.peers > 1) ptx::cluster_wait();
      if (ptx::elect_one()) load_inputs<kInputs, kTokens>(block);
    }
  } else {
    ptx::claim_registers<232>();
    ptx::cluster_wait();
    Consumer<Format, Operand, kTokens, kSpan> consumer(block, warp - 4);
    block.template for_each_tile<kTokens>([&](const Tile& tile) { consumer.run(tile); });
    // A peer may still be releasing this block's stages.
    if (g.peers > 1) consumer.wait_for_peers();
  }
#endif
}

}  // namespace jaxq::cuda::wgmma
