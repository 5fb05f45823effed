// How the threads of the mma kernel fill its stages.
#pragma once

#include "cuda/gemm/groups.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/swizzle.h"

namespace jaxq::cuda::mma {

// One thread's share of the copies. Tokens and rows that do not exist are left stale, since their
// results are dropped. Past K, x and the codes are zeros.
template <class Decoder, class Encoder, int kTokens, bool kScalesSpans>
class Loader {
 public:
  static constexpr int kStageK = stage_inputs(kTokens, Decoder::kTileK, Encoder::kBits);
  static constexpr int kPlaneBytes = Encoder::bytes(kStageK);
  using Rows = Swizzle<Encoder::kPlanes * kPlaneBytes>;  // Of x.
  using Groups = gemm::StageGroups<Decoder, Encoder, kStageK, kRows>;

 private:
  static constexpr int kTokenThreads = Encoder::kPlanes * kPlaneBytes / 16;
  static constexpr int kTokensAtOnce = kThreads / kTokenThreads;
  static constexpr int kTileBytes = 4 * Decoder::kTileWords, kRunBytes = kRows * kTileBytes;
  static constexpr int kRuns = kStageK / Decoder::kTileK;
  static constexpr int kRunCopies = ceil_div(kRunBytes, 16 * kThreads);
  static constexpr int kGroupThreads = Groups::kGroupBytes / 16;
  static_assert(kStageK / kSmallestGroup * kGroupThreads <= kThreads, "one copy takes all groups");
  static_assert(!kScalesSpans || kStageK / kSmallestQuantizedGroup * kTokens <= kThreads,
                "and one all the scales of x");

 public:
  static constexpr int kCopies = kTokens / kTokensAtOnce + kRuns * kRunCopies + 2 + kScalesSpans;

  __device__ Loader(const gemm::Params& params, const gemm::Job& job, const Operands& operands)
      : params_(params), k_(job.first_input), input_scales_(operands, threadIdx.x % kTokens) {
    const int rows = min(kRows, operands.rows() - job.first_row), tokens = operands.batch.tokens;
    const int groups = Groups::count(operands.weights), token = threadIdx.x / kTokenThreads;
    const int x_byte = threadIdx.x * 16 % kPlaneBytes,
              group_byte = threadIdx.x % kGroupThreads * 16;
    const int plane = threadIdx.x * 16 / kPlaneBytes % Encoder::kPlanes;

    codes_ = operands.codes<Decoder>(k_ / Decoder::kTileK, job.first_row) + 4 * threadIdx.x;
    run_words_ = int64_t{operands.weights.n_tiles} * Decoder::kTileWords;
    codes_target_ = params.layout.codes + 16 * threadIdx.x;
    code_bytes_left_ = rows * kTileBytes - 16 * threadIdx.x;

    x_ = operands.staged_x(token) + plane * params.staged.row_bytes + k_ / kStageK * kPlaneBytes +
         x_byte;
    x_stride_ = kTokensAtOnce * params.staged.pitch;
    x_target_ = Rows::offset(token, threadIdx.x % kTokenThreads * 16);
    x_end_ = (params.staged.row_bytes - x_byte) * 8 / Encoder::kBits;
    tokens_left_ = tokens - token;

    scales_ = operands.group_scales<Decoder>(0, job.first_row) + group_byte;
    zeros_ = operands.zeros(0, job.first_row) + group_byte;
    group_pitch_ = operands.group_pitch<Decoder>();
    copies_group_ =
        threadIdx.x / kGroupThreads < groups && group_byte < rows * kTileN * Decoder::kScaleBytes;
    copies_input_scale_ = threadIdx.x / kTokens < groups && threadIdx.x % kTokens < tokens;
    ptx::keep(codes_target_), ptx::keep(x_target_), ptx::keep(x_end_), ptx::keep(x_stride_);
  }

  __device__ int input() const { return k_; }

  __device__ void advance() { k_ += kStageK, x_ += kPlaneBytes, codes_ += kRuns * run_words_; }

  // Calls copy(index, offset in the stage, source, valid) for the stage that begins with input().
  // The index is a constant below kCopies. The source's type gives the size.
  template <class Copy>
  __device__ void for_each_copy(Copy copy) const {
    const gemm::Layout& layout = params_.layout;
    const Weights& w = params_.parts[0].weights;
    auto vector = [](const void* source) { return static_cast<const uint4*>(source); };
    auto group = [&](int in_stage) -> unsigned {
      return min((k_ >> w.group_shift) + in_stage, w.groups - 1);
    };
    int index = 0;

#pragma unroll
    for (int i = 0; i < kRuns * kRunCopies; ++i, ++index) {
      const int run = i / kRunCopies, byte = i % kRunCopies * 16 * kThreads;
      if (byte < code_bytes_left_) {
        copy(index, codes_target_ + run * kRunBytes + byte,
             vector(codes_ + run * run_words_ + byte / 4), k_ + run * Decoder::kTileK < w.k);
      }
    }
    const char* x = x_;
#pragma unroll
    for (int token = 0; token < kTokens; token += kTokensAtOnce, x += x_stride_, ++index) {
      if (token < tokens_left_)
        copy(index, Rows::move(x_target_, token, 0), vector(x), k_ < x_end_);
    }
    if (copies_group_) {
      const uint64_t offset = uint64_t{group(threadIdx.x / kGroupThreads)} * group_pitch_;
      const int byte = 16 * threadIdx.x;
      if (w.group_scales) copy(index, layout.scales + byte, vector(scales_ + offset), true);
      if (has_zeros<Decoder>(w))
        copy(index + 1, layout.zeros + byte, vector(zeros_ + offset), true);
    }
    if (kScalesSpans && copies_input_scale_) {
      const int span = threadIdx.x / kTokens, token = threadIdx.x % kTokens;
      copy(index + 2, layout.x_scales + 4 * (span * params_.geometry.tokens + token),
           input_scales_.of_group(group(span)), true);
    }
  }

 private:
  const gemm::Params& params_;
  int k_;
  const uint32_t* codes_;
  const char *x_, *scales_, *zeros_;
  const gemm::InputScales input_scales_;
  int64_t run_words_, x_stride_;
  unsigned group_pitch_;
  int codes_target_, x_target_;
  int code_bytes_left_, tokens_left_;  // From this thread's first on.
  int x_end_;                          // The first stage whose inputs it must fill with zeros.
  bool copies_group_, copies_input_scale_;
};

// wait_copies, for a number that is known only at run time.
template <int kMost>
__device__ __forceinline__ void wait_copies(int groups_in_flight) {
  ptx::wait_copies<kMost>();
  if constexpr (kMost > 0) {
    if (groups_in_flight < kMost) wait_copies<kMost - 1>(groups_in_flight);
  }
}

// Calls body(stage, midway) for each stage of a job, while cp.async fills the next ones. The body
// calls midway() once, between decoding and multiplying.
//
// Warps that left a barrier together would all decode at once, while the tensor cores idle. So, of
// the two warps that share a scheduler, one meets the barrier midway, and runs half a stage behind.
template <class AnyLoader, class Body>
__device__ __forceinline__ void stream_through_ring(const gemm::Params& params,
                                                    const gemm::Job& job, AnyLoader loader,
                                                    uint32_t shared, Body body) {
  const int depth = params.geometry.depth, stage_bytes = params.layout.stage_bytes;
  const bool staggered = depth >= kStaggeredDepth;
  const bool behind = staggered && ptx::warp_index() >= kWarps / 2;
  const int ahead = depth - 1 - staggered;  // Stages in flight.
  const uint32_t last = shared + (depth - 1) * stage_bytes;
  auto next = [&](uint32_t stage) { return stage == last ? shared : stage + stage_bytes; };

  uint32_t free = shared;
  auto load = [&] {
    if (loader.input() < job.end_input) {
      loader.for_each_copy([&](int, int offset, auto* source, bool valid) {
        if constexpr (sizeof(*source) == 16) ptx::copy_async(free + offset, source, valid);
        if constexpr (sizeof(*source) == 4) ptx::copy_word_async(free + offset, source, valid);
      });
    }
    ptx::commit_copies();
    loader.advance();
    free = next(free);
  };
  auto wait_for_stage = [&] {
    wait_copies<kMaxDepth - 3>(ahead - 1);
    ptx::sync_block();
  };

#pragma unroll 1
  for (int i = 0; i < ahead; ++i) load();
  if (behind) wait_for_stage();
  uint32_t full = shared;
#pragma unroll 1
  for (int left = job.end_input - job.first_input; left > 0; full = next(full)) {
    left -= AnyLoader::kStageK;
    if (!behind) wait_for_stage();
    load();
    body(full, [&] {
      if (behind && left > 0) wait_for_stage();
    });
  }
}

// Likewise for Turing, which has no cp.async. The next stage waits in registers.
template <class AnyLoader, class Body>
__device__ __forceinline__ void stream_through_registers(const gemm::Job& job, AnyLoader loader,
                                                         uint32_t stage, Body body) {
  uint4 held[AnyLoader::kCopies];
  auto fetch = [&] {
    loader.for_each_copy([&](int index, int, auto* source, bool valid) {
      held[index] = {};
      if (!valid) return;
      const auto bits = __ldg(source);
      memcpy(held + index, &bits, sizeof(bits));
    });
  };

  fetch();
#pragma unroll 1
  while (loader.input() < job.end_input) {
    __syncthreads();
    loader.for_each_copy([&](int index, int offset, auto* source, bool) {
      using Bits = std::decay_t<decltype(*source)>;
      Bits bits;
      memcpy(&bits, held + index, sizeof(bits));
      *static_cast<Bits*>(__cvta_shared_to_generic(stage + offset)) = bits;
    });
    __syncthreads();
    loader.advance();
    if (loader.input() < job.end_input) fetch();
    body(stage, [] {});
  }
}

}  // namespace jaxq::cuda::mma
