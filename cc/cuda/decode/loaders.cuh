// The warps that fill the decode kernel's ring, from sm_90 on. A stage is full when two of them
// have arrived: the one that loads all the codes, and the one whose turn it is to load the rest.
#pragma once

#include "cuda/decode/encode.cuh"
#include "cuda/scales.cuh"

namespace jaxq::cuda::decode {

constexpr int kHandOverArrivals = 32 + 1;
constexpr int kFillsPerStage = 1 + kHandOverArrivals;

// Ends a warp's share of a stage. The copies may still be in flight.
__device__ __forceinline__ void hand_over(const Ring& ring, uint32_t bulk_bytes) {
  ptx::arrive_after_copies(ring.full());
  __syncwarp();
  if (ptx::elect_one()) ptx::arrive_expecting(ring.full(), bulk_bytes);
}

// How a consumer comes by its steps.
template <bool kXMayBeEncoded>
struct RingFeed {
  const Block& block;
  bool x_is_encoded;  // For all the steps, outside the ring.

  __device__ static void prepare() {}
  __device__ static constexpr bool has_more() { return false; }

  template <class Body>
  __device__ void for_each_step(Body body) const {
    Ring ring = block.ring();
    ring.consume(block.steps, [&](int lap_start) {
      const uint32_t stage = block.address(block.stage(ring.slot));
      const uint32_t lap_of_x = block.address(block.encoded_stage(x_is_encoded ? lap_start : 0));
      body(
          Stage{stage, kXMayBeEncoded ? lap_of_x + ring.slot * block.layout.encoded_bytes : stage});
    });
  }
};

// A loader's life. It needs nothing from the cluster, but having arrived at its barrier it must
// wait there too. It does so before it waits for any consumer: under racecheck no warp passes that
// barrier until all are waiting at it. With the ring full, it then has time for meanwhile().
template <class Load, class Meanwhile>
__device__ __forceinline__ void for_each_step(const Block& block, int first, int stride, Load load,
                                              Meanwhile meanwhile) {
#pragma unroll 1
  for (int step = first;; step += stride) {
    if (unsigned(step - block.geometry.depth) < stride) ptx::cluster_wait(), meanwhile();
    if (step >= block.steps) break;
    load(step);
  }
}

// One warp requests all the codes, so that they arrive in the order of their use. Tiles past the
// matrix are left stale: any bits decode to finite numbers, and those meet only zeros.
template <class Decoder>
class CodeLoader {
  static constexpr int kTileBytes = 4 * Decoder::kTileWords;

 public:
  __device__ explicit CodeLoader(const Block& block) : block_(block), ring_(block.ring()) {}

  // A stage's codes are one contiguous run for each K tile and side.
  __device__ void load(int step) {
    const int first = unsigned(block_.first_input(step)) / Decoder::kTileK;
    const int in_stage = unsigned(block_.stage_inputs()) / Decoder::kTileK;
    const int runs = max(0, min(in_stage, block_.weights.k_tiles - first));
    const int run_bytes = block_.rows * kTileBytes;
    auto for_each_run = [&](auto copy) {
#pragma unroll 1
      for (int side = 0; side < 1 << block_.log_sides; ++side) {
        const Operands operands = block_.side(side);
        const uint32_t* source = operands.codes<Decoder>(first, block_.first_row);
        uint32_t target =
            block_.address(block_.stage(ring_.slot)) + side * block_.geometry.rows * kTileBytes;
#pragma unroll 2
        for (int run = 0; run < runs; ++run) {
          copy(target, reinterpret_cast<const char*>(source));
          target += block_.stage_rows() * kTileBytes;
          source += int64_t{operands.weights.n_tiles} * Decoder::kTileWords;
        }
      }
    };
    if (step > ring_.slot) ring_.wait_empty();

    if (ptx::elect_one()) {
      for_each_run([&](uint32_t target, const char* source) {
        ptx::copy_bulk(target, source, run_bytes, ring_.full(), ptx::Reuse::kOnce);
      });
      ptx::arrive_expecting(ring_.full(), runs * run_bytes << block_.log_sides);
    }
    ring_.advance();
  }

 private:
  const Block& block_;
  Ring ring_;
};

// Copies the scales and zeros of each span of a stage. A group may cover several spans.
template <class Decoder>
__device__ __forceinline__ void copy_groups(const Block& block, int side, int first_input,
                                            uint32_t stage) {
  constexpr int kRowBytes = kTileN * Decoder::kScaleBytes;
  const Geometry& g = block.geometry;
  const Weights& w = block.weights;
  const Operands operands = block.side(side);
  // Neighbouring lanes take neighbouring vectors of a span, at least four of them.
  const int log_spans = g.log_stage_spans(), log_lanes = max(5 - log_spans, 2);
  const unsigned lane = threadIdx.x % 32, first_byte = 16 * (lane & ((1 << log_lanes) - 1));
  const unsigned first_row = side * g.rows + first_byte / kRowBytes;
  const char* scales = operands.group_scales<Decoder>(0, block.first_row);
  const char* zeros = operands.zeros(0, block.first_row);
#pragma unroll 1
  for (int span = lane >> log_lanes; span < 1 << log_spans; span += 32 >> log_lanes) {
    const unsigned group = w.group_of(first_input + span * g.span_inputs());
    const uint64_t source = uint64_t{group} * operands.group_pitch<Decoder>();
    uint32_t target =
        stage + ((first_row << log_spans) + span) * kRowBytes + first_byte % kRowBytes;
#pragma unroll 1
    for (unsigned byte = first_byte; byte < block.rows * kRowBytes; byte += 16 << log_lanes) {
      if (w.group_scales)
        ptx::copy_cached_async(target + block.layout.scales, scales + source + byte);
      if (has_zeros<Decoder>(w))
        ptx::copy_cached_async(target + block.layout.zeros, zeros + source + byte);
      target += 16 << (log_lanes + log_spans);
    }
  }
}

// Copies one plane of staged activations. Returns the bytes left to the copy engine.
template <class Encoder>
__device__ __forceinline__ uint32_t copy_inputs(const Block& block, int plane, int first_input,
                                                uint32_t target, uint32_t full) {
  const Staged& staged = block.staged;
  const int bytes = Encoder::bytes(block.stage_inputs()), pitch = block.layout.x_pitch;
  const int64_t first_byte = int64_t{first_input} * (Encoder::kBits / 8);
  const int64_t bytes_left = staged.row_bytes - first_byte;
  const char* source = block.staged_x() + plane * staged.row_bytes + first_byte;
  target += plane * bytes;
  // Shorter rows would crowd the codes out of the copy engine.
  if (bytes >= 512 && bytes <= bytes_left) {
    if (ptx::elect_one()) {
#pragma unroll 4
      for (int token = 0; token < block.tokens; ++token, source += staged.pitch) {
        ptx::copy_bulk(target + token * pitch, source, bytes, full, ptx::Reuse::kNormal);
      }
    }
    return block.tokens * bytes;
  }
  // Where a row is shorter than the warp, its lanes spread over several tokens.
  const int lane = threadIdx.x % 32, log_lanes = min(5, __ffs(bytes) - 5);
#pragma unroll 1
  for (int at = (lane & ((1 << log_lanes) - 1)) * 16; at < bytes; at += 512) {
#pragma unroll 2
    for (int token = lane >> log_lanes; token < block.tokens; token += 32 >> log_lanes) {
      ptx::copy_cached_async(target + token * pitch + at, source + token * staged.pitch + at,
                             at < bytes_left);
    }
  }
  return 0;
}

// Copies the staged activations' scale for each span and token of a stage.
__device__ __forceinline__ void copy_input_scales(const Block& block, int first_input,
                                                  uint32_t target) {
  const Geometry& g = block.geometry;
  const int token = threadIdx.x % 4 * 4;
#pragma unroll 1
  for (int span = threadIdx.x % 32 / 4; span < 1 << g.log_stage_spans(); span += 8) {
    const float* scales = block.x_scales(first_input + span * g.span_inputs());
    ptx::copy_async(target + 4 * (span * kMaxTokens + token), scales + token, token < block.tokens);
  }
}

// Per-channel weights get scales that come to 1, which spares the consumers a branch.
template <class Decoder>
__device__ __forceinline__ void fill_scales(const Block& block, char* stage) {
  auto fill = [&](int begin, int end, uint32_t word) {
#pragma unroll 1
    for (int at = begin + threadIdx.x % 32 * 4; at < end; at += 128) {
      *reinterpret_cast<uint32_t*>(stage + at) = word;
    }
  };
  fill(block.layout.scales, block.layout.zeros, neutral_scales<Decoder, float>());
  if (block.staged.x) fill(block.layout.x_scales, block.layout.x, __float_as_uint(1));
}

// Loads everything but the codes, for every loaders-th stage from `turn` on.
template <class Decoder, class Encoder, bool kExact, class Source, class Meanwhile>
__device__ __forceinline__ void load_inputs_and_scales(const Block& block, const Source& x,
                                                       int turn, Meanwhile meanwhile) {
  const Weights& w = block.weights;
  const Layout& layout = block.layout;
  const int turns = block.geometry.loaders;

  Ring ring = block.ring();
  ring.slot = turn;
  auto load = [&](int step) {
    const int k = block.first_input(step), stage = block.stage(ring.slot);
    if (step >= ring.depth) ring.wait_empty();
    if constexpr (!kExact) {
#pragma unroll 1
      for (int side = 0; side < 1 << block.log_sides; ++side) {
        if (w.group_scales || w.zeros) copy_groups<Decoder>(block, side, k, block.address(stage));
      }
      if (!w.group_scales && step < ring.depth) fill_scales<Decoder>(block, block.shared + stage);
    }
    uint32_t bulk_bytes = 0;
    if (block.staged.x) {
#pragma unroll
      for (int plane = 0; plane < Encoder::kPlanes; ++plane) {
        bulk_bytes +=
            copy_inputs<Encoder>(block, plane, k, block.address(stage + layout.x), ring.full());
      }
      if (Encoder::kQuantized && !kExact && w.group_scales) {
        copy_input_scales(block, k, block.address(stage + layout.x_scales));
      }
    } else if (!block.geometry.run_steps) {
      encode_inputs<Encoder>(block, x, step, 1, ring.slot, 0, 1);
    }
    hand_over(ring, bulk_bytes);
    ring.advance(turns);
  };
  for_each_step(block, turn, turns, load, meanwhile);
}

}  // namespace jaxq::cuda::decode
