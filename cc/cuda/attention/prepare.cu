// The two passes before attention. One finds the keys' mean and the values' peaks, and the other
// quantizes both into tiles.
#include "cuda/attention/launch.h"
#include "cuda/attention/sequence.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::attention {
namespace {

// Neighbouring blocks take neighbouring heads, which lie side by side in memory.
struct Place {
  Sequence sequence;
  int part;

  __device__ Place(const Problem& problem, unsigned block, int parts)
      : sequence(problem, block / problem.kv_heads / parts, block % problem.kv_heads),
        part(block / problem.kv_heads % parts) {}
};

template <int kHeadDim, class T>
__global__ void __launch_bounds__(2 * kHeadDim)
    statistics_kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  constexpr int kRows = 16, kAtOnce = 4;
  __shared__ float sums[kRows][kHeadDim], peaks[kRows][kHeadDim];
  ptx::let_next_kernel_start();
  const auto [sequence, chunk] = Place(problem, blockIdx.x, problem.plan.chunks);
  const int row = threadIdx.x / (kHeadDim / 8), channel = threadIdx.x % (kHeadDim / 8) * 8;

  const float share = 1.0f / max(sequence.keys, 1);  // Applied first, so that no sum overflows.
  float sum[8] = {}, peak[8] = {};
#pragma unroll 1
  for (int key = chunk * kRows * kAtOnce + row; key < sequence.keys;
       key += problem.plan.chunks * kRows * kAtOnce) {
    uint4 k[kAtOnce], v[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      k[j] = sequence.load<uint4>(problem.k, key + j * kRows, channel);
      v[j] = sequence.load<uint4>(problem.v, key + j * kRows, channel);
    }
#pragma unroll
    for (int i = 0; i < 8 * kAtOnce; ++i) {
      sum[i % 8] = fmaf(element<T>(k[i / 8], i % 8), share, sum[i % 8]);
      peak[i % 8] = raise_peak(peak[i % 8], element<T>(v[i / 8], i % 8));
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[row][channel + i] = sum[i], peaks[row][channel + i] = peak[i];
  __syncthreads();

  if (threadIdx.x >= kHeadDim) return;
  float total = 0, largest = 0;
  for (int i = 0; i < kRows; ++i) {
    total += sums[i][threadIdx.x], largest = raise_peak(largest, peaks[i][threadIdx.x]);
  }
  auto* out = reinterpret_cast<float*>(sequence.workspace() + problem.plan.statistics());
  out[2 * chunk * kHeadDim + threadIdx.x] = total;
  out[(2 * chunk + 1) * kHeadDim + threadIdx.x] = largest;
}

// A block of 2 * kHeadDim threads makes one tile.
template <int kHeadDim, class T>
class TileWriter {
  static constexpr int kKeyRuns = 4, kRunStride = kTileKeys / kKeyRuns;

 public:
  struct Shared {
    float means[kHeadDim], value_multipliers[kHeadDim];
    uint32_t key_peaks[kKeyScales];
  };

  // A thread takes 16 channels of four keys that share a scale, and 4 channels of 16 values.
  __device__ TileWriter(const Sequence& sequence, int tile, Shared& shared)
      : sequence_(sequence),
        problem_(sequence.problem),
        shared_(shared),
        first_key_(tile * kTileKeys),
        tile_(sequence.workspace() + int64_t{tile} * problem_.plan.tile.bytes()) {
#pragma unroll
    for (int i = 0; i < 2 * kKeyRuns; ++i) {
      keys_[i] = sequence.load<uint4>(problem_.k, first_key_ + key_row() + i / 2 * kRunStride,
                                      key_channel() + i % 2 * 8);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      values_[i] = sequence.load<uint2>(problem_.v, first_key_ + value_key() + i, value_channel());
    }
  }

  __device__ void run() const {
    join_statistics();
    __syncthreads();
    float keys[kKeyRuns][16], own_peak = 0;
#pragma unroll
    for (int i = 0; i < 16 * kKeyRuns; ++i) {
      float* key = keys[i / 16] + i % 16;
      *key = smoothed(i / 16, i % 16);
      if (i % 4 == 3) mix(key - 3);
    }
#pragma unroll
    for (int i = 0; i < 16 * kKeyRuns; ++i) {
      own_peak = raise_peak(own_peak, keys[i / 16][i % 16]);
    }
    const uint32_t peak = max_over_lanes(__float_as_uint(own_peak), 2 * kHeadDim / 16);
    if (threadIdx.x % 8 == 0) atomicMax(&shared_.key_peaks[key_row() % 8 / 2], peak);
    write_values();
    __syncthreads();
    write_keys(keys);
  }

 private:
  __device__ static int key_row() { return threadIdx.x / (kHeadDim / 16); }
  __device__ static int key_channel() { return threadIdx.x % (kHeadDim / 16) * 16; }
  __device__ static int value_key() { return threadIdx.x / (kHeadDim / 4) * 16; }
  __device__ static int value_channel() { return threadIdx.x % (kHeadDim / 4) * 4; }

  __device__ void join_statistics() const {
    const auto* column =
        reinterpret_cast<const float*>(sequence_.workspace() + problem_.plan.statistics()) +
        threadIdx.x;
    float sum = 0, peak = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < problem_.plan.chunks; ++chunk) {
      const float value = column[2 * chunk * kHeadDim];
      sum += value, peak = raise_peak(peak, value);
    }
    if (threadIdx.x < kKeyScales) shared_.key_peaks[threadIdx.x] = 0;
    if (threadIdx.x < kHeadDim) {
      shared_.means[threadIdx.x] = sum;
      return;
    }
    const ActivationScale scale(Activations::kFp8, peak);
    shared_.value_multipliers[threadIdx.x - kHeadDim] = scale.multiplier;
    if (first_key_ == 0) sequence_.value_scales()[threadIdx.x - kHeadDim] = scale.scale;
  }

  __device__ float smoothed(int run, int i) const {
    const float key = element<T>(keys_[2 * run + i / 8], i % 8);
    const bool counts = first_key_ + key_row() + run * kRunStride < sequence_.keys;
    return counts ? key - shared_.means[key_channel() + i] : 0;
  }

  __device__ void write_keys(const float (&keys)[kKeyRuns][16]) const {
    const int group = key_row() % 8 / 2;
    const ActivationScale scale(Activations::kInt8, __uint_as_float(shared_.key_peaks[group]));
    if (key_row() == 2 * group && key_channel() == 0) {
      reinterpret_cast<float*>(tile_ + problem_.plan.tile.scales())[group] = scale.scale;
    }
    auto* out = reinterpret_cast<uint4*>(tile_) + key_channel() / 16 * kTileKeys + key_row();
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      auto quad = [&](int i) { return int8_quad(keys[run] + i, scale.multiplier); };
      out[run * kRunStride] = {quad(0), quad(4), quad(8), quad(12)};
    }
  }

  __device__ void write_values() const {
    const TileLayout layout = problem_.plan.tile;
    auto* rows = reinterpret_cast<uint4*>(tile_ + layout.values()) +
                 value_key() / 16 * layout.value_bytes * kHeadDim;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float multiplier = shared_.value_multipliers[value_channel() + c];
      auto at = [&](int key) { return element<T>(values_[key], c) * multiplier; };
      uint4* out = rows + value_row(value_channel() + c);
      if (layout.value_bytes == 1) {
        // The keys go in the order in which a lane holds their scores.
        auto quad = [&](int i) { return e4m3_quad(at(i), at(i + 1), at(i + 8), at(i + 9)); };
        *out = {quad(0), quad(2), quad(4), quad(6)};
      } else {
        auto pair = [&](int i) { return half_pair(at(i), at(i + 1)); };
        out[0] = {pair(0), pair(2), pair(4), pair(6)};
        out[kHeadDim] = {pair(8), pair(10), pair(12), pair(14)};
      }
    }
  }

  const Sequence& sequence_;
  const Problem& problem_;
  Shared& shared_;
  const int first_key_;
  char* const tile_;
  uint4 keys_[2 * kKeyRuns];
  uint2 values_[16];
};

// Goes backwards, to begin with what the first pass left in L2.
template <int kHeadDim, class T>
__global__ void __launch_bounds__(2 * kHeadDim, 256 / kHeadDim)
    quantize_kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  __shared__ typename TileWriter<kHeadDim, T>::Shared shared;
  const auto [sequence, tile] = Place(problem, gridDim.x - 1 - blockIdx.x, problem.plan.tiles);
  const TileWriter<kHeadDim, T> writer(sequence, tile, shared);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (tile * kTileKeys < sequence.keys) writer.run();
}

template <int kHeadDim, class T>
cudaError_t prepare_as(const Problem& problem, const Device& device, cudaStream_t stream) {
  auto run = [&](auto kernel, int parts, bool starts_early) {
    const dim3 grid(problem.batch * problem.kv_heads * parts);
    return launch(kernel, problem, {grid, 2 * kHeadDim, 0, 0, starts_early}, device, stream);
  };
  if (auto error = run(statistics_kernel<kHeadDim, T>, problem.plan.chunks, false)) return error;
  return run(quantize_kernel<kHeadDim, T>, problem.plan.tiles, true);
}

}  // namespace

cudaError_t prepare(const Problem& problem, const Device& device, cudaStream_t stream) {
  const bool wide = problem.plan.tile.head_dim == 128;
  const auto run = problem.dtype == DType::kF16
                       ? wide ? prepare_as<128, half> : prepare_as<64, half>
                   : wide ? prepare_as<128, bf16>
                          : prepare_as<64, bf16>;
  return run(problem, device, stream);
}

}  // namespace jaxq::cuda::attention
