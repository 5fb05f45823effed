// Writes out the float weights, transposed, for XLA's dot.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/scales.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kWarps = 4;

// A warp decodes one tile into shared memory, and writes its channels from there in whole vectors.
template <class Decoder, class T>
__global__ void __launch_bounds__(32 * kWarps) dequantize_kernel(const Dequantize dequantize) {
  constexpr int kPerVector = 16 / sizeof(T), kVectors = Decoder::kTileK / kPerVector;
  struct alignas(2 * sizeof(T)) Neighbours {
    T first, second;
  };
  // The spare vector spreads the channels over the banks.
  __shared__ __align__(16) T tiles[kWarps][kTileN][Decoder::kTileK + kPerVector];

  const Weights& w = dequantize.weights;
  const int lane = threadIdx.x % 32, k_tile = blockIdx.x * kWarps + threadIdx.x / 32;
  const int first_k = k_tile * Decoder::kTileK;
  auto& tile = tiles[threadIdx.x / 32];
  if (k_tile >= w.k_tiles) return;

  for (int64_t matrix = blockIdx.z; matrix < w.stack; matrix += gridDim.z) {
    for (int row = blockIdx.y; row < w.n_tiles; row += gridDim.y) {
      const int64_t index = w.tile_index(matrix, k_tile, row);
      uint32_t words[Decoder::kLaneWords];
      Decoder::read_lane(words, TileAt{w.codes + index * Decoder::kTileWords}, lane);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int in_tile = lane / 4 * 2 + r, channel = min(row * kTileN + in_tile, w.n - 1);
        const float channel_scale =
            std::is_same_v<T, half> ? kHalfHeadroom : w.channel_scales[matrix * w.n + channel];
        float scale = channel_scale, zero = 0;
#pragma unroll
        for (int k = 0; k < Decoder::kTileK; k += 8) {
          if (k == 0 || (k % kSmallestGroup == 0 && (k & ((1u << w.group_shift) - 1)) == 0)) {
            const int64_t at = w.group_index(matrix, w.group_of(first_k + k), 0) + channel;
            if (w.group_scales) scale = channel_scale * group_scale<Decoder>(w, at);
            if (w.zeros) zero = to_float(w.zeros[at], DType::kF16);
          }
          auto weight = [&](int half) {
            const uint32_t word = words[k / Decoder::kChunkK * 2 + r];
            const int field = Decoder::field(word, k % Decoder::kChunkK / 8, half);
            return T((level<Decoder>(field, w.levels_of(matrix)) - zero) * scale);
          };
          reinterpret_cast<Neighbours*>(tile[in_tile] + k)[lane % 4] = {weight(0), weight(1)};
        }
      }
      __syncwarp();

#pragma unroll
      for (int vector = 0; vector < kTileN * kVectors; vector += 32) {
        const int in_tile = (vector + lane) / kVectors, k = lane % kVectors * kPerVector;
        const int channel = row * kTileN + in_tile, count = w.k - first_k - k;
        if (channel >= w.n || count <= 0) continue;
        T* out = static_cast<T*>(dequantize.out) + (matrix * w.n + channel) * w.k + first_k + k;
        if (w.k % kPerVector == 0) {
          *reinterpret_cast<uint4*>(out) = *reinterpret_cast<const uint4*>(tile[in_tile] + k);
        } else {
#pragma unroll 1
          for (int i = 0; i < min(count, kPerVector); ++i) out[i] = tile[in_tile][k + i];
        }
      }
      __syncwarp();
    }
  }
}

}  // namespace

cudaError_t launch_dequantize(const Dequantize& dequantize, cudaStream_t stream) {
  const Weights& w = dequantize.weights;
  if (w.format == kSub1) return launch_scatter(dequantize, stream);
  const auto kernel = visit_decoder(w.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    return dequantize.out_dtype == DType::kBF16  ? dequantize_kernel<Decoder, bf16>
           : dequantize.out_dtype == DType::kF16 ? dequantize_kernel<Decoder, half>
                                                 : dequantize_kernel<Decoder, float>;
  });
  const dim3 grid(ceil_div(w.k_tiles, kWarps), std::min(w.n_tiles, 65535),
                  std::min<int64_t>(w.stack, 65535));
  return launch(kernel, dequantize, {grid, 32 * kWarps}, {}, stream);
}

}  // namespace jaxq::cuda
