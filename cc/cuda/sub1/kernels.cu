// The kernels for sub1. A warp walks one channel's codes, with a lane for every few codes, and
// touches only the non-zero weights.
#include "cuda/epilogue.cuh"
#include "cuda/inputs.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

using gather::kWarps;

__device__ const uint32_t kDictionary[sub1::kEntries] = {
#include "sub1_dictionary.inc"
};

// A warp's place in a channel. It advances by rounds of kPerLane consecutive codes for each lane.
// Entries are looked up one round ahead, and codes loaded two ahead.
class Cursor {
  static constexpr int kPerLane = 4, kRound = 32 * kPerLane, kNoCode = -1;

 public:
  __device__ Cursor(const Weights& w, int64_t matrix, int channel)
      : range_(channel < w.n ? w.streams.channel(matrix, w.n, channel) : sub1::Streams::Range{}),
        levels_{} {
    if (channel < w.n) {
      levels_ = {w.streams.lows[matrix * w.n + channel], w.channel_scales[matrix * w.n + channel]};
    }
    int first_codes[kPerLane];
    load(first_codes, 0);
    load(later_codes_, kRound);
    look_up(first_codes);
  }

  // Calls body(k - begin, weight) in some lane for each non-zero k in [begin, end). Which lane, and
  // the order within it, depend on the codes alone. Calls must go through the inputs in order.
  template <class Body>
  __device__ void for_each_nonzero(int begin, int end, Body body) {
#pragma unroll 1
    while (true) {
      if (round_end_ > begin) {
        int k = first_input_ - begin;
#pragma unroll
        for (const sub1::Entry& entry : entries_) {
#pragma unroll
          for (int i = 0; i < sub1::kMaxNonzeros; ++i) {
            const int at = k + entry.place(i);
            if (entry.symbol(i) != sub1::kZero && unsigned(at) < unsigned(end - begin)) {
              body(at, entry.symbol(i) == sub1::kLow ? levels_.x : levels_.y);
            }
          }
          k += entry.length();
        }
      }
      if (round_end_ >= end || range_.count <= 0) return;
      advance();
    }
  }

 private:
  __device__ void load(int (&codes)[kPerLane], int skipped) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int at = skipped + threadIdx.x % 32 * kPerLane + i;
      codes[i] = at < range_.count ? __ldg(range_.codes + at) : kNoCode;
    }
  }

  __device__ void look_up(const int (&codes)[kPerLane]) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) next_[i] = {codes[i] == kNoCode ? 0 : kDictionary[codes[i]]};
  }

  __device__ void advance() {
    int length = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) entries_[i] = next_[i], length += next_[i].length();
    range_.codes += kRound, range_.count -= kRound;
    look_up(later_codes_);
    load(later_codes_, kRound);

    const int through = round_end_ + scan_lanes(length, [](int a, int b) { return a + b; });
    first_input_ = through - length;
    round_end_ = __shfl_sync(~0u, through, 31);
  }

  sub1::Streams::Range range_;  // From the next round on.
  float2 levels_;
  sub1::Entry entries_[kPerLane] = {}, next_[kPerLane];
  int later_codes_[kPerLane];
  int first_input_ = 0, round_end_ = 0;  // Of this lane's entries, and of the warp's.
};

struct GatherParams {
  Problem problem;
  int window;
};

// Copies inputs [begin, end) of each token to shared memory. Returns a bit for each token in which
// this thread saw NaN or Inf.
__device__ __forceinline__ uint32_t load_window(const Operands& operands, int begin, int end,
                                                float* window, int pitch) {
  const Batch& batch = operands.batch;
  const Inputs x(operands.matmul);
  const int vectors = ceil_div(end - begin, 8);
  uint32_t spoiled = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < vectors * batch.tokens; i += blockDim.x) {
    const int token = batch.tokens == 1 ? 0 : i / vectors, k = 8 * (i - token * vectors);
    alignas(16) float values[8];
    x.unpack(values, x.fetch(operands.token_row(token), begin + k));
    auto* target = reinterpret_cast<float4*>(window + token * pitch + k);
    target[0] = reinterpret_cast<float4*>(values)[0];
    target[1] = reinterpret_cast<float4*>(values)[1];
    spoiled |= uint32_t(Inputs::peak_bits(values) >= 0x7f800000) << token;
  }
  return spoiled;
}

// A block multiplies kWarps channels by kTokens tokens, which it gathers from shared memory. A
// multiprocessor of Turing has threads for only two blocks.
template <int kTokens>
__global__ void __launch_bounds__(32 * kWarps, kTokens == 1 && kArchitecture != 75 ? 3 : 2)
    gather_kernel(JAXQ_GRID_CONSTANT const GatherParams params) {
  extern __shared__ __align__(16) float window[];
  const Matmul& matmul = params.problem.matmul;
  const Weights& w = matmul.weights;
  const unsigned across = ceil_div(w.n, kWarps);
  const Batch batch = find_batch<kTokens>(matmul, blockIdx.y, blockIdx.x / across);
  const Operands operands(params.problem, batch);
  const int first_channel = blockIdx.x % across * kWarps, lane = threadIdx.x % 32;
  if (!batch.has_product()) {
    return write_zeros(operands, first_channel, kWarps, threadIdx.x, blockDim.x);
  }

  // Zero weights are skipped, but NaN or Inf times zero must still give NaN.
  auto* spoiled = reinterpret_cast<uint32_t*>(window + kTokens * params.window);
  if (threadIdx.x == 0) *spoiled = 0;

  const int channel = first_channel + threadIdx.x / 32;
  Cursor cursor(w, batch.matrix, channel);
  float sums[kTokens] = {};
#pragma unroll 1
  for (int begin = 0; begin < w.k; begin += params.window) {
    const int end = min(begin + params.window, w.k);
    __syncthreads();
    if (const uint32_t bits = load_window(operands, begin, end, window, params.window)) {
      atomicOr(spoiled, bits);
    }
    __syncthreads();
    cursor.for_each_nonzero(begin, end, [&](int k, float weight) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t == 0 || t < batch.tokens) {
          sums[t] = fmaf(weight, window[t * params.window + k], sums[t]);
        }
      }
    });
  }

  float mine = 0;  // Lane t writes token t.
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      sums[t] += __shfl_xor_sync(~0u, sums[t], distance);
    }
    if (lane == t) mine = *spoiled >> t & 1 ? NAN : sums[t];
  }
  if (lane >= batch.tokens || channel >= w.n) return;
  Epilogue(operands, channel, Epilogue::kInTheSum)
      .write(matmul, operands.out_index(lane, channel), mine);
}

// Each warp writes out one channel, by way of a window in shared memory.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    scatter_kernel(JAXQ_GRID_CONSTANT const Dequantize dequantize) {
  constexpr int kVectors = 192, kPerVector = 16 / sizeof(T), kWindow = kVectors * kPerVector;
  __shared__ uint4 windows[kWarps][kVectors];
  const Weights& w = dequantize.weights;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (row >= w.stack * w.n) return;

  Cursor cursor(w, row / w.n, row % w.n);
  uint4* vectors = windows[threadIdx.x / 32];
  T* window = reinterpret_cast<T*>(vectors);
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int begin = 0; begin < w.k; begin += kWindow) {
    const int count = min(kWindow, w.k - begin);
    for (int i = lane; i < kVectors; i += 32) vectors[i] = {};
    __syncwarp();
    cursor.for_each_nonzero(begin, begin + count,
                            [&](int k, float value) { window[k] = T(value); });
    __syncwarp();
    T* out = static_cast<T*>(dequantize.out) + row * w.k + begin;
    if (w.k % kPerVector == 0) {
      for (int i = lane; i < count / kPerVector; i += 32)
        reinterpret_cast<uint4*>(out)[i] = vectors[i];
    } else {
      for (int i = lane; i < count; i += 32) out[i] = window[i];
    }
    __syncwarp();
  }
}

}  // namespace

cudaError_t launch_gather(const Problem& problem, const Plan& plan, const Device& device,
                          cudaStream_t stream) {
  const Matmul& matmul = problem.matmul;
  const gather::Geometry& g = plan.gather;
  const dim3 grid(count_batches(matmul, g.tokens) * ceil_div(matmul.weights.n, kWarps),
                  matmul.x_stack());
  return launch(g.tokens == 1 ? gather_kernel<1> : gather_kernel<gather::kMaxTokens>,
                {problem, g.window}, {grid, 32 * kWarps, g.shared_bytes()}, device, stream);
}

cudaError_t launch_scatter(const Dequantize& dequantize, cudaStream_t stream) {
  const dim3 grid(ceil_div(dequantize.weights.stack * dequantize.weights.n, kWarps));
  return launch(dequantize.out_dtype == DType::kBF16 ? scatter_kernel<bf16> : scatter_kernel<float>,
                dequantize, {grid, 32 * kWarps}, {}, stream);
}

}  // namespace jaxq::cuda
