// One block of attention over a cache.
//
// The keys that a tile sees are cut into parts, by their number alone. Each of the tile's blocks
// takes a run of parts, and leaves a record of each in the workspace. The last block to finish
// merges those in order, so no result depends on how many blocks there are.
#pragma once

#include "cuda/cached/slabs.cuh"
#include "cuda/cached/warp.cuh"
#include "cuda/ptx/grid.cuh"

namespace jaxq::cuda::cached {

struct Params {
  Problem problem;
  Geometry geometry;
};

// The grid is [batch][heads of keys][tiles and their splits].
template <class Element, int kDim, int kTileRows>
class Block {
  JAXQ_INLINE static constexpr Layout layout() { return {kDim, Element::kBytes, kTileRows}; }
  using TeamSlabs = Slabs<Element, kDim, kTileRows>;
  static constexpr int kThreads = layout().threads(), kRoundKeys = TeamSlabs::kRoundKeys;

 public:
  // Later tiles see more keys, so they start first.
  __device__ Block(const Params& params, char* shared)
      : problem_(params.problem),
        geometry_(params.geometry),
        shared_(shared),
        head_(problem_, blockIdx.x, blockIdx.y),
        split_(blockIdx.z & ((1 << geometry_.log_splits) - 1)),
        tile_(kTileRows == kWarpRows
                  ? 0
                  : problem_.plan.tiles - 1 - (blockIdx.z >> geometry_.log_splits)),
        first_row_(tile_ * kTileRows),
        rows_(min(head_.new_tokens * problem_.group_heads - first_row_, kTileRows)) {}

  __device__ void run() const {
    const bool overflows = head_.overflows();
    if (overflows || rows_ <= 0) {
      __syncthreads();
    } else {
      attend();
    }
    if (split_ == 0) fill_rows(overflows ? 0 : max(rows_, 0), overflows ? NAN : 0);

    // A length is updated in place, by the last block to have read it. Every way here has a
    // barrier.
    const unsigned last = gridDim.y * gridDim.z - 1;
    if (threadIdx.x == kThreads - 1 &&
        atomicInc(counter(head_.index - head_.kv_head, 0), last) == last) {
      problem_.lengths[head_.batch_row] = head_.new_length();
    }
  }

 private:
  __device__ void attend() const {
    const Plan& plan = problem_.plan;
    const Range keys{head_.seen_by(first_row_).begin, head_.seen_by(first_row_ + rows_ - 1).end};
    const unsigned even_share = ((keys.size() - 1) >> plan.log_parts) + 1;
    const unsigned part_keys = max(ceil_div(even_share, kRoundKeys) * kRoundKeys, plan.least_part);
    const int parts = keys.size() <= part_keys ? 1 : ceil_div(keys.size(), part_keys);
    const int each = ((parts - 1) >> geometry_.log_splits) + 1;
    const Range own{split_ * each, min(split_ * each + each, parts)};
    if (own.size() <= 0) return __syncthreads();

    int part = own.begin;
    stream({keys.begin + own.begin * int(part_keys),
            min(keys.begin + own.end * int(part_keys), keys.end)},
           part_keys, [&](auto record_of) {
             for_each_record([&](int row, int dim) {
               const Record record = record_of(row, dim);
               if (parts == 1) return write_result(row, dim, record);
               record.store(in_workspace(row, part), problem_.head_dim, dim);
             });
             ++part;
           });
    if (parts == 1) return;
    __syncthreads();
    if (own.size() < parts && !completes_tile(own.size(), parts)) return;
    for_each_record([&](int row, int dim) {
      Record record;
      const float* records = in_workspace(row, 0);
      auto of_part = [&](int part) {
        const int dims = problem_.head_dim;
        return Record::load(records + part * (dims + kRecordHeader), dims, dim);
      };
      // Missing terms cost as many instructions as the others.
      parts <= 4 ? record.merge<4>(parts, of_part) : record.merge<16>(parts, of_part);
      write_result(row, dim, record);
    });
  }

  // Attends to `keys`. After each part it calls end_part with a function that gives its records.
  template <class EndPart>
  __device__ void stream(Range keys, int part_keys, EndPart end_part) const {
    const uint32_t shared = ptx::shared_address(shared_);
    const TeamSlabs slabs(head_, geometry_, shared, keys.end);
    start(slabs, keys);
    WarpAttention<Element, kDim, kTileRows> warp(head_, first_row_, shared);
    int slot = 0, part_end = min(keys.begin + part_keys, keys.end);
#pragma unroll 1
    for (int round = keys.begin; round < keys.end; round += kRoundKeys) {
      const int offset = slabs.offset(slabs.team(), slot);
      slabs.wait_for_oldest();
      if (slabs.position(round) < keys.end) warp.attend(shared + offset, slabs.position(round));
      slabs.sync_team();
      if (round + kRoundKeys >= part_end) {
        warp.write_records(shared_ + offset, rows_);
        __syncthreads();
        end_part([&](int row, int dim) { return merge_teams(slabs, slot, row, dim); });
        if (part_end == keys.end) return;
        __syncthreads();
        warp.start_part();
        part_end = min(part_end + part_keys, keys.end);
      }
      slabs.request(round + geometry_.depth * kRoundKeys, slot);
      if (++slot == geometry_.depth) slot = 0;
    }
  }

  // Fills the rings, and brings in the queries. A block also appends the new keys that it needs,
  // and then reads them like any others. So several tiles may write one key, all with the same
  // bits.
  __device__ void start(const TeamSlabs& slabs, Range keys) const {
    const int first_new = max(keys.begin, head_.old_length);
    const int appended = problem_.tokens <= kMaxDecodeTokens ? max(keys.end - first_new, 0) : 0;
    int slot = 0;
    auto request = [&](bool only_old) {
#pragma unroll 1
      for (; slot < geometry_.depth; ++slot) {
        const int round = keys.begin + slot * kRoundKeys;
        if (only_old && slabs.position(round) + layout().slab_keys() > first_new) break;
        slabs.request(round, slot);
      }
    };
    const int first_token = first_new - head_.old_length;
    bring_in<Element>(head_, kDim, {first_row_, first_row_ + rows_}, shared_,
                      {first_token, first_token + appended}, [&] { request(appended > 0); });
    __syncthreads();
    request(false);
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

  __device__ Record merge_teams(const TeamSlabs& slabs, int slot, int row, int dim) const {
    auto of_team = [&](int team) {
      const char* record = shared_ + slabs.offset(team, slot) + row * layout().record_bytes();
      return Record::load(reinterpret_cast<const float*>(record), kDim, dim);
    };
    if constexpr (layout().teams() == 1) return of_team(0);
    Record record;
    record.merge<layout().teams()>(layout().teams(), of_team);
    return record;
  }

  // Whether this block's parts were the last to be done. It can then read the others' records.
  __device__ bool completes_tile(int own_parts, int parts) const {
    uint32_t* done = counter(head_.index, 1 + tile_);
    const bool is_last =
        threadIdx.x == 0 && ptx::add_in_order(done, own_parts) + own_parts == parts;
    if (is_last) *done = 0;
    return __syncthreads_or(is_last);
  }

  __device__ void write_result(int row, int dim, Record record) const {
    if (problem_.sinks) {
      const int head = head_.query_head(first_row_ + row);
      const DType dtype = problem_.sinks_dtype;
      const float sink = to_float(load_bits(problem_.sinks, dtype, head), dtype);
      record.merge<1>(1, [&](int) { return Record{{}, sink * kLog2E, 1}; });
    }
    const float factor = __fdividef(1 / Element::kProbabilityScale, record.total);
    const float4 sums = record.sums;
    store_floats(problem_.out, problem_.dtype,
                 int64_t{head_.row_index(first_row_ + row)} * problem_.head_dim + dim,
                 {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
  }

  // Gives the tile's results one value, from row `first` on.
  __device__ void fill_rows(int first, float value) const {
    const int end = min(problem_.tokens * problem_.group_heads - first_row_, kTileRows);
#pragma unroll 1
    for (int row = first; row < end; ++row) {
      if (4 * threadIdx.x >= problem_.head_dim) break;
      store_floats(problem_.out, problem_.dtype,
                   int64_t{head_.row_index(first_row_ + row)} * problem_.head_dim + 4 * threadIdx.x,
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

  const Problem& problem_;
  const Geometry& geometry_;
  char* const shared_;
  const Head head_;
  const int split_, tile_, first_row_;
  const int rows_;  // Of the tile, without padding. May be negative.
};

}  // namespace jaxq::cuda::cached
