// How a consumer of the decode kernel comes by its steps, on cards without a copy engine.
//
// It streams its own weights, through a ring that cp.async fills or, on Turing, through registers.
// Staged activations come the same way, and the warps of a slice, which share them, meet at every
// step. Others are encoded by the whole block, for a run of as many steps as it has room for.
#pragma once

#include "cuda/decode/copies.cuh"
#include "cuda/decode/encode.cuh"

namespace jaxq::cuda::decode {

template <class Decoder, class Encoder, int kTokenTiles, bool kExact, class Source>
class Stream {
  static constexpr bool kHasAsyncCopies = kArchitecture >= 80;
  using OfWeights = WeightCopies<Decoder, kExact>;
  using OfInputs = InputCopies<Encoder, kTokenTiles, kExact>;

 public:
  // Requests the first steps.
  __device__ Stream(const Block& block, const Source& x, int warp)
      : block_(block),
        x_(x),
        warp_(warp),
        slice_(warp & ((1 << block.geometry.log_slices) - 1)),
        weights_(block, warp >> block.geometry.log_slices, slice_),
        inputs_(block, warp >> block.geometry.log_slices, slice_),
        left_(block.weights.k - slice_ * kStepK),
        first_(block.address(block.stage(0))),
        free_(first_) {
    const Geometry& g = block.geometry;
    if constexpr (kHasAsyncCopies) {
#pragma unroll 1
      for (int slot = 1; slot < g.depth; ++slot) request(), free_ += block.layout.stage_bytes;
    } else {
      fetch();
    }
    last_ = free_;
    meeting_warps_ = block.staged.x ? block.stage_rows() : 1;
    weights_.keep(), inputs_.keep(), ptx::keep(first_), ptx::keep(meeting_warps_);

    if (!kExact && !block.weights.group_scales) fill_scales();
  }

  // Before each run.
  __device__ void prepare() {
    const Geometry& g = block_.geometry;
    const int first = end_;
    end_ = block_.staged.x ? block_.steps : min(block_.steps, first + g.run_steps);
    if (!block_.staged.x) {
      if (first > 0) __syncthreads();
      encode_inputs<Encoder>(block_, x_, first, end_ - first, 0, warp_, g.consumers());
      __syncthreads();
    }
    // The last slices may have no part in the block's last step.
    const int own_steps = (((block_.weights.k - 1) / kStepK - slice_) >> g.log_slices) + 1;
    run_ = min(end_, own_steps) - first;
  }

  __device__ bool has_more() const { return end_ < block_.steps; }

  template <class Body>
  __device__ void for_each_step(Body body) {
    uint32_t encoded = block_.address(block_.encoded_stage(0));
#pragma unroll 1
    for (int step = run_; step > 0; --step, encoded += block_.layout.encoded_bytes) {
      if constexpr (kHasAsyncCopies) {
        static_assert(kMaxStreamDepth == 3, "one or two steps are in flight");
        ptx::wait_copies<1>();
        if (block_.geometry.depth == 2) ptx::wait_copies<0>();
        meet();
        request();
        free_ = free_ == last_ ? first_ : free_ + block_.layout.stage_bytes;
      } else {
        meet();
        store_fetched();
        advance();
        fetch();
        meet();
      }
      // The stage that is full now is the next to be free.
      body(Stage{free_, is_staged() ? free_ : encoded});
    }
  }

 private:
  __device__ void fill_scales() const {
    const Geometry& g = block_.geometry;
#pragma unroll 1
    for (int slot = 0; slot < g.depth; ++slot)
      weights_.fill_scales(block_.address(block_.stage(slot)));
    if (warp_ != slice_ || !block_.staged.x) return;
#pragma unroll 1
    for (int slot = 0; slot < g.depth; ++slot)
      inputs_.fill_scales(block_.address(block_.stage(slot)));
  }

  // Turing has no register to spare for this. There a slice always has several warps.
  __device__ bool is_staged() const {
    return min_rows(kArchitecture) > 1 ? meeting_warps_ > 1 : block_.staged.x != nullptr;
  }

  // Of all the lanes that write what this warp reads.
  __device__ void meet() const {
    if (meeting_warps_ == 1) return __syncwarp();
    ptx::sync_warps(kFirstSliceBarrier + slice_, meeting_warps_);
  }

  __device__ void advance() {
    left_ -= block_.stage_inputs(), weights_.advance(), inputs_.advance();
  }

  // What the free stage is next to hold, on Turing.
  template <class Copy>
  __device__ void for_each_copy(Copy copy) const {
    weights_.for_each(left_, copy);
    inputs_.for_each(left_,
                     [&](int index, Vector vector) { copy(OfWeights::kCount + index, vector); });
  }

  __device__ void request() {
    if (left_ > 0) {
      weights_.for_each(left_, [&](int, Vector vector) {
        if (vector.wanted) ptx::copy_async(free_ + vector.offset, vector.source, vector.valid);
      });
      inputs_.for_each(left_, [&](int, Vector vector) {
        if (vector.wanted)
          ptx::copy_cached_async(free_ + vector.offset, vector.source, vector.valid);
      });
    }
    ptx::commit_copies();
    advance();
  }

  // Sets every register, without a branch. Otherwise the compiler moves a loaded value to where the
  // last one was, and so waits for it at once.
  __device__ void fetch() {
    for_each_copy([&](int index, Vector vector) {
      ptx::load_global(fetched_[index], vector.source, left_ > 0 && vector.wanted && vector.valid);
    });
  }

  __device__ void store_fetched() const {
    for_each_copy([&](int index, Vector vector) {
      if (vector.wanted) ptx::store_vector(free_ + vector.offset, fetched_[index]);
    });
  }

  const Block& block_;
  const Source& x_;
  const int warp_, slice_;
  OfWeights weights_;
  OfInputs inputs_;
  int left_;                      // Inputs, from the step that is copied next to the end of K.
  uint32_t first_, free_, last_;  // Stages.
  int meeting_warps_;
  int run_;      // This warp's steps in the run.
  int end_ = 0;  // The block's, up to the end of the run.
  uint32_t fetched_[OfWeights::kCount + OfInputs::kCount][4];
};

}  // namespace jaxq::cuda::decode
