// How the decode kernel prepares activations that no pass before it has staged.
#pragma once

#include "cuda/decode/block.cuh"
#include "cuda/inputs.cuh"
#include "cuda/norm.cuh"

namespace jaxq::cuda::decode {

// Brings activations through registers, to convert, norm or quantize them, or because they
// are misaligned. `warps` warps share out `steps` steps, whose stages lie in order from
// `first_slot` on.
template <class Encoder, class Source>
__device__ __forceinline__ void encode_inputs(const Block& block, const Source& x, int first_step,
                                              int steps, int first_slot, int warp, int warps) {
  constexpr int kBatch = 2;
  const Scaling<Encoder> scaling{block.matmul};
  const bool has_scales = Encoder::kQuantized && block.layout.x > block.layout.x_scales;
  // Vectors of 8 inputs are numbered [step][token][vector], with tokens up to a power of two.
  const int log_vectors = 4 + block.geometry.log_local_slices();
  const int log_stage = log_vectors + 32 - __clz(block.tokens - 1), count = steps << log_stage;
  auto token_of = [&](int i) { return (i & ((1 << log_stage) - 1)) >> log_vectors; };
  auto input_of = [&](int i) { return 8 * (i & ((1 << log_vectors) - 1)); };
  auto exists = [&](int i) { return i < count && token_of(i) < block.tokens; };

#pragma unroll 1
  for (int first = 32 * warp; first < count; first += 32 * warps * kBatch) {
    typename Source::Raw raw[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + 32 * warps * j + threadIdx.x % 32;
      const int k = block.first_input(first_step + (i >> log_stage)) + input_of(i);
      raw[j] = x.fetch(block.token_row(token_of(i)), exists(i) ? k : block.weights.k);
    }
#pragma unroll
    for (int j = 0; j < kBatch && first + 32 * warps * j < count; ++j) {
      const int i = first + 32 * warps * j + threadIdx.x % 32, token = token_of(i), k = input_of(i);
      float values[8];
      x.unpack(values, raw[j]);
      const float scale =
          scaling.apply(values, scaling.needs_token_peak() ? block.peaks()[token] : 0);
      char* stage = block.shared + block.encoded_stage(first_slot + (i >> log_stage));
      char* row = stage + block.layout.x + token * block.layout.x_pitch;
      Encoder::store({row, k, Encoder::bytes(block.stage_inputs()), exists(i)}, values);
      if (has_scales && exists(i) && (k & (block.geometry.span_inputs() - 1)) == 0) {
        auto* scales = reinterpret_cast<float*>(stage + block.layout.x_scales);
        scales[(k << block.geometry.log_spans) / kStepK * kMaxTokens + token] =
            scaling.per_group() ? scale : 1;
      }
    }
  }
}

template <class Encoder>
__device__ __forceinline__ bool finds_peaks(const Block& block) {
  return !block.staged.x && Scaling<Encoder>{block.matmul}.needs_token_peak();
}

// `warps` warps find each token's peak, while the first codes are on their way.
__device__ __forceinline__ void find_peaks(const Block& block, int warp, int warps) {
  const Inputs x(block.matmul);
  const int lane = threadIdx.x % 32;
  const int parts = max(1, warps / block.tokens);  // Of each token.
#pragma unroll 1
  for (int job = warp; job < parts * block.tokens; job += warps) {
    const int token = job / parts, first = 8 * (job % parts * 32 + lane);
    const uint32_t peak =
        max_over_lanes(x.peak_bits(block.token_row(token), first, 256 * parts), 32);
    if (lane == 0) atomicMax(block.peaks() + token, peak);
  }
  ptx::sync_warps(kPeaksBarrier, warps);
}

// The last consumers have no share in encoding a few tokens, so they sum their squares meanwhile.
__device__ __forceinline__ void sum_squares(const Block& block, int consumer) {
  constexpr int kShares = NormedInputs::kShares;
  const int consumers = block.geometry.consumers();
#pragma unroll 1
  for (int job = consumers - 1 - consumer; job < kShares * block.tokens; job += consumers) {
    const float sum = NormedInputs(*block.fused).squares(job / kShares, job % kShares);
    if (threadIdx.x % 32 == 0) block.squares(0)[job] = sum;
  }
}

}  // namespace jaxq::cuda::decode
