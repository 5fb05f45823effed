// Takes a GEMM's sums through the epilogue, and stores them two channels at a time.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"

namespace jaxq::cuda::gemm {

// One lane's view: channels `channel` and `channel + 1`, and a batch of tokens.
class Output {
 public:
  // `factor` is a power of two that the sums still lack.
  __device__ Output(const Operands& operands, int channel, float factor)
      : matmul_(operands.matmul),
        epilogues_{{operands, channel}, {operands, channel + 1}},
        index_(operands.out_index(0, channel)),
        tokens_(operands.batch.tokens),
        channels_(operands.weights.n - channel),
        factor_(factor) {
    if (operands.staged.token_scales) {
      token_scales_ = operands.token_scales();
      if (8 * threadIdx.x % 256 < tokens_)
        ptx::prefetch_to_l1(token_scales_ + 8 * threadIdx.x % 256);
    }
  }

  // Writes kTiles tiles of 8 tokens: the first, and every stride-th after it. sum(j, i) is element
  // i of the j-th of them, as mma lays it out.
  template <int kTiles, class Sum>
  __device__ void write(Sum sum, int first_tile = 0, int stride = 1) const {
    const DType dtype = matmul_.out_dtype;
    // Stores are predicated: the tensor cores idle meanwhile, and branches would double the time.
    if (dtype != DType::kF32 && matmul_.weights.n % 2 == 0 && uintptr_t(matmul_.out) % 4 == 0) {
      each_pair<kTiles>(sum, first_tile, stride, [&](char* out, float2 y, bool inside) {
        ptx::store_if(inside, out, narrow_pair(y, dtype));
      });
    } else {
      write_singly<kTiles>(sum, first_tile, stride);
    }
  }

 private:
  // Unrolled, this would be most of a kernel's code. Registers have no index, so the loop moves the
  // sums down instead.
  template <int kTiles, class Sum>
  __device__ void write_singly(Sum sum, int first_tile, int stride) const {
    constexpr int kAtOnce = kTiles < 4 ? kTiles : 4;
    const DType dtype = matmul_.out_dtype;
    float sums[4 * kTiles];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums[i] = sum(i / 4, i % 4);
#pragma unroll 1
    for (int done = 0; done < kTiles; done += kAtOnce) {
      each_pair<kAtOnce>(
          [&](int j, int i) { return sums[4 * j + i]; }, first_tile + done * stride, stride,
          [&](char* out, float2 y, bool inside) {
            const bool wide = dtype == DType::kF32, both = inside && channels_ > 1;
            ptx::store_if(inside && wide, out, __float_as_uint(y.x));
            ptx::store_if(both && wide, out + 4, __float_as_uint(y.y));
            ptx::store_if(inside && !wide, out, uint16_t(narrow_pair(y, dtype)));
            ptx::store_if(both && !wide, out + 2, uint16_t(narrow_pair(y, dtype) >> 16));
          });
#pragma unroll
      for (int i = 4 * kAtOnce; i < 4 * kTiles; ++i) sums[i - 4 * kAtOnce] = sums[i];
    }
  }

  template <int kTiles, class Sum, class Store>
  __device__ void each_pair(Sum sum, int first_tile, int stride, Store store) const {
    const int lane = threadIdx.x % 32, in_tile = lane % 4 * 2;

    Epilogue::Ready epilogues[] = {epilogues_[0].ready(matmul_, factor_),
                                   epilogues_[1].ready(matmul_, factor_)};
    ptx::keep(epilogues[0].bias), ptx::keep(epilogues[1].bias);

    // The warp's lanes hold the scales of four tiles between them.
    float token_scales[ceil_div(kTiles, 4)];
#pragma unroll
    for (int i = 0; i < ceil_div(kTiles, 4); ++i) {
      const int token = 8 * (first_tile + (4 * i + lane / 8) * stride) + lane % 8;
      token_scales[i] = token_scales_ ? token_scales_[min(token, tokens_ - 1)] : 1;
    }

    const int size = size_of(matmul_.out_dtype), first_token = 8 * first_tile + in_tile;
    const int64_t pitch = int64_t{matmul_.weights.n} * size;
    char* out = static_cast<char*>(matmul_.out) + index_ * size + first_token * pitch;
    const int tokens = channels_ > 0 ? tokens_ - first_token : 0;
#pragma unroll
    for (int j = 0; j < kTiles; ++j, out += 8 * stride * pitch) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float token_scale = __shfl_sync(~0u, token_scales[j / 4], j % 4 * 8 + in_tile + i);
        const float2 y{epilogues[0](sum(j, i), token_scale),
                       epilogues[1](sum(j, 2 + i), token_scale)};
        store(out + i * pitch, y, 8 * j * stride + i < tokens);
      }
    }
  }

  const Matmul& matmul_;
  const Epilogue epilogues_[2];
  const int64_t index_;
  const int tokens_, channels_;  // That exist, from this lane's first on.
  const float factor_;
  const float* token_scales_ = nullptr;
};

}  // namespace jaxq::cuda::gemm
