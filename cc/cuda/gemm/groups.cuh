// The scales and zeros in a GEMM's stage: how they get there, and how a lane reads its own.
#pragma once

#include "cuda/dequantizer.cuh"
#include "cuda/gemm/job.cuh"

namespace jaxq::cuda::gemm {

// For activations that have no scales. Copying these spares the consumers a branch.
struct UnitScales {
  float of_token[wgmma::kMaxTokens];

  constexpr UnitScales() : of_token() {
    for (float& scale : of_token) scale = 1;
  }
};
static __device__ const UnitScales kUnitScales;

// SpanScales whose tokens always have scales.
struct StageScales : SpanScales {
  __device__ float2 of_tokens(int tile) const {
    return bit_cast<float2>(ptx::load_words(tokens + 32 * tile + threadIdx.x % 4 * 8));
  }
};

// A stage holds kStageK inputs, and has room for kMaxRows rows.
template <class Decoder, class Encoder, int kStageK, int kMaxRows>
class StageGroups {
  static constexpr int kRowBytes = kTileN * Decoder::kScaleBytes;

 public:
  static constexpr int kGroupBytes = kMaxRows * kRowBytes;

  __device__ static int count(const Weights& w) { return max(1, kStageK >> w.group_shift); }

  // `row` is the warp's first in the tile.
  __device__ StageGroups(const Params& params, int row)
      : params_(params),
        weights_(params.parts[0].weights),
        own_(row * kRowBytes + lane_scale_offset<Decoder>()) {
    ptx::keep(own_);
  }

  // For the first kSteps mmas of a stage. `row` counts from the warp's first.
  template <class Dequantizer, int kSteps>
  __device__ auto dequantizers(uint32_t stage, int lane, int row = 0) const {
    return SpanDequantizers<Dequantizer, kSteps>(
        [&](int step) {
          return Dequantizer(weights_, own(stage + params_.layout.scales, step, row),
                             own(stage + params_.layout.zeros, step, row));
        },
        lane);
  }

  // For the sums of the span that begins with mma number `step`, or for its sum of x.
  __device__ StageScales span_scales(uint32_t stage, int step, bool for_zeros, int row = 0) const {
    const Layout& layout = params_.layout;
    const uint32_t tokens = stage + layout.x_scales + 4 * group_of(step) * params_.geometry.tokens;
    const SpanScales scales{
        load_scales<Decoder, float, true>(weights_, own(stage + layout.scales, step, row)), tokens};
    return {for_zeros ? scales.for_zeros(own(stage + layout.zeros, step, row)) : scales};
  }

 private:
  __device__ int group_of(int step) const { return step * Encoder::kMmaK >> weights_.group_shift; }

  __device__ uint32_t own(uint32_t values, int step, int row) const {
    return values + own_ + row * kRowBytes + group_of(step) * kGroupBytes;
  }

  const Params& params_;
  const Weights& weights_;
  uint32_t own_;  // Of this lane's two channels, in a group.
};

// The scales of one token's activations.
class InputScales {
 public:
  __device__ InputScales(const Operands& operands, int token)
      : first_((operands.staged.group_scales ? operands.x_scales(0) : kUnitScales.of_token) +
               token),
        pitch_(operands.staged.group_scales ? operands.staged.scale_pitch : 0) {}

  // The next tokens' follow it.
  __device__ const float* of_group(unsigned group) const {
    return first_ + uint64_t{group} * pitch_;
  }

 private:
  const float* first_;
  unsigned pitch_;
};

}  // namespace jaxq::cuda::gemm
