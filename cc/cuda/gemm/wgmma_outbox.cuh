// Results that leave through shared memory and the copy engine, while the next job runs. Stored
// directly, a large tile holds up the tensor cores for thousands of cycles.
#pragma once

#include "cuda/gemm/output.cuh"
#include "cuda/gemm/wgmma_loaders.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace jaxq::cuda::wgmma {

// One warp's, so it needs no barrier. It holds a job's last whole chunks, as [token][channel].
class Outbox {
 public:
  __device__ Outbox(const Block& block, const Job& job, int row)
      : map_(&block.params.out),
        channel_((job.first_row + row) * kTileN),
        first_token_(job.operands(block.params).token_row()),
        end_(unsigned(job.batch.tokens) / gemm::kChunkTokens),
        first_(end_ - block.params.geometry.outbox_chunks),
        address_(block.shared + block.params.layout.outbox +
                 row * block.params.geometry.outbox_chunks * kOutboxChunkBytes) {
    if (first_ == end_) return;
    ptx::wait_for_box_reads();
    __syncwarp();
  }

  __device__ bool takes(int chunk) const { return first_ <= chunk && chunk < end_; }

  __device__ void put(int chunk, const gemm::PackedChunk& words) const {
    constexpr int kTokenBytes = 2 * kTileN;
    const uint32_t box = address_ + (chunk - first_) * kOutboxChunkBytes;
    const uint32_t own = box + threadIdx.x % 4 * 2 * kTokenBytes + threadIdx.x % 32 / 4 * 4;
#pragma unroll
    for (int i = 0; i < 2 * gemm::kChunkTiles; ++i) {
      *static_cast<uint32_t*>(__cvta_shared_to_generic(own + (i / 2 * 8 + i % 2) * kTokenBytes)) =
          words[i / 2][i % 2];
    }
    ptx::show_writes_to_copy_engine();
    __syncwarp();
    if (ptx::elect_one())
      ptx::store_box(map_, channel_, first_token_ + chunk * gemm::kChunkTokens, box);
  }

 private:
  const CUtensorMap* const map_;
  const int channel_, first_token_;
  const int end_, first_;  // Chunks.
  const uint32_t address_;
};

}  // namespace jaxq::cuda::wgmma
