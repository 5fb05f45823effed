// One block of attention over a cache.
//
// The keys that a tile sees are cut into parts, by their number alone. Blocks along the grid's y
// take turns at the parts, and leave a record of each in the workspace. The last of them to finish
// merges those in order, so no result depends on how many blocks there are.
#pragma once

#include "cuda/cached/warp.cuh"

namespace jaxq::cuda::cached {

struct Params {
  Problem problem;
  int depth;  // Stages in the ring.
};

template <class Element, int kDim, int kTileRows>
class Block {
  JAXQ_INLINE static constexpr Layout layout() { return {kDim, Element::kBytes, kTileRows}; }
  static constexpr int kStageKeys = layout().stage_keys();

 public:
  // Later tiles see more keys, so they start first.
  __device__ Block(const Params& params, char* shared)
      : problem_(params.problem),
        depth_(params.depth),
        shared_(shared),
        head_(problem_, blockIdx.x / problem_.plan.tiles),
        tile_(problem_.plan.tiles - 1 - blockIdx.x % problem_.plan.tiles),
        first_row_(tile_ * kTileRows),
        rows_(min(head_.new_tokens * problem_.group_heads - first_row_, kTileRows)) {}

  __device__ void run() const {
    // A length is updated in place, by the last block to have read it.
    const bool overflows = __syncthreads_or(head_.overflows());
    const unsigned readers = problem_.kv_heads * problem_.plan.tiles * gridDim.y;
    unsigned arrival = readers;
    if (threadIdx.x == kThreads - 1) {
      arrival = atomicInc(counter(head_.index - head_.kv_head, 0), readers - 1);
    }
    if (!overflows && rows_ > 0) attend();
    if (blockIdx.y == 0) fill_rows(overflows ? 0 : max(rows_, 0), overflows ? NAN : 0);
    if (arrival == readers - 1) problem_.lengths[head_.batch_row] = head_.new_length();
  }

 private:
  __device__ void attend() const {
    const Range keys{head_.seen_by(first_row_).begin, head_.seen_by(first_row_ + rows_ - 1).end};
    const int wanted =
        min(ceil_div(keys.size(), problem_.plan.least_part), problem_.plan.max_parts);
    const int part_keys = ceil_div(keys.size(), wanted * kStageKeys) * kStageKeys;
    const int parts = ceil_div(keys.size(), part_keys);
    if (blockIdx.y >= parts) return;

#pragma unroll 1
    for (int part = blockIdx.y; part < parts; part += gridDim.y) {
      const int begin = keys.begin + part * part_keys;
      attend_to_part({begin, min(begin + part_keys, keys.end)}, part == blockIdx.y);
      for_each_record([&](int row, int dim) {
        const Record record = merge_warps(row, dim);
        if (parts == 1) return write_result(row, dim, record);
        record.store(in_workspace(row, part), problem_.head_dim, dim);
      });
      __syncthreads();
    }
    if (parts == 1 || !is_last_of(min(parts, gridDim.y))) return;
    for_each_record([&](int row, int dim) {
      Record record;
      record.merge<16>(parts, [&](int part) {
        return Record::load(in_workspace(row, part), problem_.head_dim, dim);
      });
      write_result(row, dim, record);
    });
  }

  // Leaves each warp's records in shared memory.
  __device__ void attend_to_part(Range part, bool needs_queries) const {
    const int stages = ceil_div(part.size(), kStageKeys);
    // A block appends the new keys that it needs, and then reads them like any others. Blocks of
    // several tiles may thus write one key, all with the same bits.
    const int first_new =
        problem_.tokens <= kMaxDecodeTokens ? max(part.begin, head_.old_length) : part.end;
    const int appended = max(part.end - first_new, 0), first_token = first_new - head_.old_length;
    const int old_stages = appended ? min(depth_, (first_new - part.begin) / kStageKeys) : depth_;

#pragma unroll 1
    for (int stage = 0; stage <= depth_; ++stage) {
      if (stage == old_stages) {
        bring_in<Element>(head_, kDim, {first_row_, first_row_ + (needs_queries ? rows_ : 0)},
                          shared_, {first_token, first_token + appended});
        __syncthreads();
      }
      if (stage < depth_) request(part, stage, stage);
    }

    WarpAttention<Element, kDim, kTileRows> warp(head_, first_row_, part, address(0));
#pragma unroll 1
    for (int stage = 0, slot = 0; stage < stages;
         ++stage, slot = slot + 1 < depth_ ? slot + 1 : 0) {
      wait_for_oldest_stage();
      warp.attend(slot_address(slot), part.begin + stage * kStageKeys);
      __syncthreads();
      request(part, stage + depth_, slot);
    }
    warp.write_records(shared_ + layout().ring(), rows_);
    __syncthreads();
  }

  // Starts to copy a stage, if the part has it. What lies past the part is not read, and becomes 0.
  __device__ void request(Range part, int stage, int slot) const {
    constexpr int kVectors = kDim * Element::kBytes / 16, kKeysAtOnce = kThreads / kVectors;
    const int first = part.begin + stage * kStageKeys, count = part.end - first;
    if (count > 0) {
      const int key = threadIdx.x / kVectors, byte = threadIdx.x % kVectors * 16;
      const int vector_bytes = problem_.head_dim * Element::kBytes;
      const int keys_left = byte < vector_bytes ? count - key : 0;
      const int64_t offset = head_.slot(first + key) * vector_bytes + byte;
      const char *keys = problem_.keys + offset, *values = problem_.values + offset;
      const uint32_t target = slot_address(slot) + key * layout().pitch() + byte;
#pragma unroll
      for (int i = 0; i < kStageKeys; i += kKeysAtOnce) {
        const uint32_t place = target + i * layout().pitch();
        ptx::copy_async(place, keys + i * vector_bytes, i < keys_left);
        ptx::copy_async(place + layout().values(), values + i * vector_bytes, i < keys_left);
      }
      if (Element::kScaled && threadIdx.x < 2 * kStageKeys) {
        const float* scales =
            threadIdx.x < kStageKeys ? problem_.key_scales : problem_.value_scales;
        const int scaled = threadIdx.x % kStageKeys;
        ptx::copy_word_async(slot_address(slot) + layout().key_scales() + 4 * threadIdx.x,
                             scales + head_.slot(first + scaled), scaled < count);
      }
    }
    ptx::commit_copies();
  }

  __device__ void wait_for_oldest_stage() const {
    static_assert(kMaxDepth == 4, "the count of stages in flight must be a constant");
    if (depth_ == 1) ptx::wait_copies<0>();
    if (depth_ == 2) ptx::wait_copies<1>();
    if (depth_ == 3) ptx::wait_copies<2>();
    ptx::wait_copies<3>();
    __syncthreads();
  }

  // Shares out every four dims of the rows that are not padding.
  template <class Body>
  __device__ void for_each_record(Body body) const {
    constexpr int kLanes = kDim / 4;
    const int dim = threadIdx.x % kLanes * 4;
    if (dim >= problem_.head_dim) return;
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < rows_; row += kThreads / kLanes) body(row, dim);
  }

  __device__ Record merge_warps(int row, int dim) const {
    auto of_warp = [&](int warp) {
      const int offset = layout().ring() + (warp * kWarpRows + row) * layout().record_bytes();
      return Record::load(reinterpret_cast<const float*>(shared_ + offset), kDim, dim);
    };
    if constexpr (layout().key_warps() == 1) return of_warp(0);
    Record record;
    record.merge<kWarps>(kWarps, of_warp);
    return record;
  }

  // Whether all the tile's other blocks have written their records, which this one can then read.
  __device__ bool is_last_of(unsigned blocks) const {
    return __syncthreads_or(threadIdx.x == 0 &&
                            ptx::count_arrival(counter(head_.index, 1 + tile_), blocks));
  }

  __device__ void write_result(int row, int dim, Record record) const {
    if (problem_.sinks) {
      const int head =
          head_.kv_head * problem_.group_heads + (first_row_ + row) % problem_.group_heads;
      const DType dtype = problem_.sinks_dtype;
      const float sink = to_float(load_bits(problem_.sinks, dtype, head), dtype);
      record.merge<1>(1, [&](int) { return Record{{}, sink * kLog2E, 1}; });
    }
    const float factor = __fdividef(1 / Element::kProbabilityScale, record.total);
    const float4 sums = record.sums;
    store_floats(problem_.out, problem_.dtype,
                 head_.row_index(first_row_ + row) * problem_.head_dim + dim,
                 {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
  }

  // Gives the tile's results one value, from row `first` on.
  __device__ void fill_rows(int first, float value) const {
    const int end = min(problem_.tokens * problem_.group_heads - first_row_, kTileRows);
#pragma unroll 1
    for (int row = first; row < end; ++row) {
      if (4 * threadIdx.x >= problem_.head_dim) break;
      store_floats(problem_.out, problem_.dtype,
                   head_.row_index(first_row_ + row) * problem_.head_dim + 4 * threadIdx.x,
                   {value, value, value, value});
    }
  }

  __device__ float* in_workspace(int row, int part) const {
    const int record = (first_row_ + row) * problem_.plan.max_parts + part;
    return problem_.workspace + head_.index * (problem_.plan.head_bytes / 4) +
           record * (problem_.head_dim + kRecordHeader);
  }

  __device__ uint32_t* counter(int64_t head, int index) const {
    return problem_.counters + head * kCounters + index;
  }

  __device__ uint32_t address(int offset) const { return ptx::shared_address(shared_) + offset; }
  __device__ uint32_t slot_address(int slot) const {
    return address(layout().ring() + slot * layout().stage_bytes());
  }

  const Problem& problem_;
  const int depth_;
  char* const shared_;
  const Head head_;
  const int tile_, first_row_;
  const int rows_;  // Of the tile, without padding. May be negative.
};

}  // namespace jaxq::cuda::cached
