// What one consumer of the decode kernel copies for each step, on cards without a copy engine: its
// own codes and scales, and a share of its slice's staged activations.
//
// for_each(left, copy) is for a step that begins `left` inputs before the end of K. It calls
// copy(index, vector), where the index is a constant below kCount.
//
// The kernel is short of instructions, so all that can be is worked out once and kept in registers.
#pragma once

#include "cuda/decode/block.cuh"
#include "cuda/scales.cuh"

namespace jaxq::cuda::decode {

// 16 bytes.
struct Vector {
  bool wanted;
  int offset;  // In the stage.
  const void* source;
  bool valid;  // If not, it becomes zeros.
};

template <class Decoder, bool kExact>
class WeightCopies {
  static constexpr int kTiles = kStepK / Decoder::kTileK, kTileBytes = 4 * Decoder::kTileWords;
  static constexpr int kTileCopies = ceil_div(kTileBytes, 512);
  static constexpr int kSpanBytes = kTileN * Decoder::kScaleBytes;

 public:
  static constexpr int kCount = kTiles * kTileCopies + !kExact;

  __device__ WeightCopies(const Block& block, int stage_row, int slice) {
    const Geometry& g = block.geometry;
    const int lane = threadIdx.x % 32, side = block.side_of(stage_row);
    // The last row stands in for missing ones.
    const int row = block.first_row + min(stage_row - side * g.rows, block.rows - 1);
    const Operands operands = block.side(side);
    const Weights& w = operands.weights;
    n_tiles_ = w.n_tiles;
    codes_ =
        reinterpret_cast<const char*>(operands.codes<Decoder>(slice * kTiles, row)) + 16 * lane;
    codes_stride_ = uint64_t{n_tiles_} * unsigned(kTiles * kTileBytes << g.log_slices);
    tile_stride_ = block.stage_rows() * kTileBytes;
    codes_target_ = slice * kTiles * tile_stride_ + stage_row * kTileBytes + 16 * lane;

    // Half of the lanes are for scales, and half for zeros.
    const int byte = lane % 16 * 16, span = byte / kSpanBytes;
    const bool for_zeros = lane >= 16;
    const void* array = for_zeros ? w.zeros : w.group_scales;
    const int input = span * g.span_inputs(), group = (slice * kStepK + input) >> w.group_shift;
    span_input_ = array && input < kStepK ? input : -1;
    groups_ = static_cast<const char*>(array) +
              w.group_index(block.batch.matrix, group, row) * Decoder::kScaleBytes +
              byte % kSpanBytes;
    groups_stride_ =
        uint64_t{n_tiles_} * unsigned((block.stage_inputs() >> w.group_shift) * kSpanBytes);
    groups_target_ = (for_zeros ? block.layout.zeros : block.layout.scales) +
                     (((stage_row << g.log_slices) + slice) << g.log_spans) * kSpanBytes + byte;
  }

  __device__ void keep() {
    ptx::keep(codes_target_), ptx::keep(n_tiles_), ptx::keep(tile_stride_);
    if (!kExact) ptx::keep(span_input_), ptx::keep(groups_target_);
  }

  template <class Copy>
  __device__ void for_each(int left, Copy copy) const {
#pragma unroll
    for (int i = 0; i < kTiles * kTileCopies; ++i) {
      const int tile = i / kTileCopies, byte = i % kTileCopies * 512;
      copy(i, Vector{byte + threadIdx.x % 32 * 16 < kTileBytes,
                     codes_target_ + tile * tile_stride_ + byte,
                     codes_ + uint64_t{n_tiles_} * (tile * kTileBytes) + byte,
                     tile == 0 || tile * Decoder::kTileK < left});
    }
    if (!kExact)
      copy(kCount - 1, Vector{span_input_ >= 0, groups_target_, groups_, span_input_ < left});
  }

  __device__ void advance() { codes_ += codes_stride_, groups_ += groups_stride_; }

  // Per-channel weights get scales that come to 1, which spares the consumer a branch.
  __device__ void fill_scales(uint32_t stage) const {
    const uint32_t ones = neutral_scales<Decoder, float>();
    if (threadIdx.x % 32 < kSpanBytes / 16) {
      ptx::store_vector(stage + groups_target_, {ones, ones, ones, ones});
    }
  }

 private:
  const char *codes_, *groups_;
  uint64_t codes_stride_, groups_stride_;  // From step to step.
  unsigned n_tiles_;
  int tile_stride_;  // In a stage.
  int codes_target_, groups_target_;
  int span_input_;  // Where this lane's span begins in a step, or -1 if it has none to copy.
};

// The warps of a slice take turns at the tokens.
template <class Encoder, int kTokenTiles, bool kExact>
class InputCopies {
  static constexpr int kPlaneBytes = Encoder::bytes(kStepK);
  static constexpr int kTokenLanes = Encoder::kPlanes * kPlaneBytes / 16;
  static constexpr int kTokensAtOnce = 32 / kTokenLanes;
  static constexpr int kMostTurns = 8 * kTokenTiles / (kTokensAtOnce * min_rows(kArchitecture));
  static constexpr bool kMayHaveScales = Encoder::kQuantized && !kExact;

 public:
  static constexpr int kCount = kMostTurns + kMayHaveScales;

  __device__ InputCopies(const Block& block, int stage_row, int slice) : block_(block) {
    const int lane = threadIdx.x % 32, plane = lane % kTokenLanes * 16 / kPlaneBytes;
    const int byte = lane * 16 % kPlaneBytes,
              token = stage_row * kTokensAtOnce + lane / kTokenLanes;
    x_ = block.staged_x() + token * block.staged.pitch + plane * block.staged.row_bytes +
         slice * kPlaneBytes + byte;
    input_ = byte * 8 / Encoder::kBits;
    target_ = block.layout.x + token * block.layout.x_pitch +
              plane * Encoder::bytes(block.stage_inputs()) + slice * kPlaneBytes + byte;
    const int stride = block.stage_rows() * kTokensAtOnce;
    source_stride_ = stride * block.staged.pitch, target_stride_ = stride * block.layout.x_pitch;
    end_ = block.staged.x ? target_ + (block.tokens - token) * block.layout.x_pitch : 0;
    copies_scales_ = kMayHaveScales && block.staged.group_scales &&
                     stage_row == block.stage_rows() - 1 &&
                     lane / 4 < 1 << block.geometry.log_spans;
    scales_target_ =
        block.layout.x_scales + (slice << block.geometry.log_spans) * 4 * kMaxTokens + 16 * lane;
  }

  __device__ void keep() {
    ptx::keep(input_), ptx::keep(end_), ptx::keep(target_), ptx::keep(target_stride_),
        ptx::keep(x_);
  }

  template <class Copy>
  __device__ void for_each(int left, Copy copy) const {
    const char* source = x_;
    int target = target_;
    // Only Turing needs the index. Elsewhere a loop takes the further turns, which most calls lack.
#pragma unroll
    for (int turn = 0; turn < (kArchitecture < 80 ? kMostTurns : 1); ++turn) {
      copy(turn, Vector{target < end_, target, source, input_ < left});
      source += source_stride_, target += target_stride_;
    }
#pragma unroll 1
    for (; kArchitecture >= 80 && target < end_;
         source += source_stride_, target += target_stride_) {
      copy(0, Vector{true, target, source, input_ < left});
    }
    if (kMayHaveScales && (copies_scales_ || kArchitecture < 80)) {
      const int span = threadIdx.x % 32 / 4, token = threadIdx.x % 4 * 4;
      const int input = block_.weights.k - left + span * block_.geometry.span_inputs();
      copy(kCount - 1, Vector{copies_scales_, scales_target_, block_.x_scales(input) + token,
                              token < block_.tokens});
    }
  }

  __device__ void advance() { x_ += unsigned(Encoder::bytes(block_.stage_inputs())); }

  // As WeightCopies::fill_scales, for one warp of the slice.
  __device__ void fill_scales(uint32_t stage) const {
    const uint32_t one = __float_as_uint(1);
    if (kMayHaveScales && threadIdx.x % 32 < kMaxTokens / 4) {
      ptx::store_vector(stage + scales_target_, {one, one, one, one});
    }
  }

 private:
  const Block& block_;
  const char* x_;
  int input_;              // This lane's first, in a step.
  int target_, end_;       // Of its first token, and past its last.
  int64_t source_stride_;  // From turn to turn.
  int target_stride_, scales_target_;
  bool copies_scales_;
};

}  // namespace jaxq::cuda::decode
