// Writes out the float weights, transposed, for XLA's dot.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/numeric.cuh"

namespace jaxq::cuda {
namespace {

// A block takes one tile of channels by kBlockK inputs, and a thread 8 inputs of one channel.
constexpr int kBlockK = 128, kThreads = kTileN * kBlockK / 8;

template <class Format, class T>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Weights w, T* out) {
  const int k = blockIdx.x * kBlockK + threadIdx.x % (kBlockK / 8) * 8;
  const int in_tile = threadIdx.x / (kBlockK / 8);
  if (k >= w.k) return;

  for (int64_t matrix = blockIdx.z; matrix < w.stack; matrix += gridDim.z) {
    for (int row = blockIdx.y; row < w.n_tiles; row += gridDim.y) {
      const int channel = row * kTileN + in_tile;
      if (channel >= w.n) break;
      const int64_t group = matrix * w.groups + (k >> w.group_shift);
      const int64_t at = group * w.n_tiles * kTileN + channel;
      float scale =
          std::is_same_v<T, half> ? kHalfHeadroom : w.channel_scales[matrix * w.n + channel];
      if (w.group_scales) scale *= to_float(w.group_scales[at], DType::kF16);
      const float zero = w.zeros ? to_float(w.zeros[at], DType::kF16) : 0;

      const int64_t tile = (matrix * w.k_tiles + k / Format::kTileK) * w.n_tiles + row;
      const uint32_t* words = w.codes + tile * Format::kTileWords;
      const int first = k / 8 % (Format::kTileK / 8) * 8;
      alignas(16) T values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = T((Format::value(Format::code(words, in_tile, first + i)) - zero) * scale);
      }

      T* target = out + (matrix * w.n + channel) * w.k + k;
      if (w.k % 8 == 0) {
#pragma unroll
        for (int i = 0; i < sizeof values / 16; ++i) {
          reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(values)[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (k + i < w.k) target[i] = values[i];
        }
      }
    }
  }
}

template <class Format, class T>
cudaError_t launch_as(const Dequantize& dequantize, cudaStream_t stream) {
  const Weights& w = dequantize.weights;
  const dim3 grid(ceil_div(w.k, kBlockK), std::min(ceil_div(w.n_tiles, 4), 65535),
                  std::min<int64_t>(w.stack, 65535));
  const cudaLaunchConfig_t config{grid, dim3(kThreads), 0, stream};
  return cudaLaunchKernelEx(&config, dequantize_kernel<Format, T>, w,
                            static_cast<T*>(dequantize.out));
}

}  // namespace

cudaError_t launch_dequantize(const Dequantize& dequantize, cudaStream_t stream) {
  return visit_format(dequantize.weights.format, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    return dequantize.out_dtype == DType::kBF16  ? launch_as<Format, bf16>(dequantize, stream)
           : dequantize.out_dtype == DType::kF16 ? launch_as<Format, half>(dequantize, stream)
                                                 : launch_as<Format, float>(dequantize, stream);
  });
}

}  // namespace jaxq::cuda
