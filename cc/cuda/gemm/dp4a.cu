// The matmul for cards without suitable tensor cores: dp4a for integers, and plain multiply-adds
// for floats. Compiled once per format, which JAXQ_DECODER names.
//
// A block multiplies one row of tiles by eight tokens, and its warps take turns at the tiles. Lane
// 4g + t holds channels 2g and 2g + 1, and a quarter of each 32 inputs, as it would for mma.
#include "cuda/batch.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kWarps = 8, kTokens = 8, kChunkK = 32;

// A lane's part of the products over one chunk, for each of its channels, and of the sum of x.
template <class T>
struct Dots {
  T codes[2], ones;
};

template <class Decoder, int kPlanes>
struct IntegerChunk {
  using Total = int64_t;
  static constexpr int kFactor = Decoder::kByteFactor;
  uint32_t quads[2][2];  // [16 inputs][channel]

  __device__ IntegerChunk(const uint32_t* words, int chunk) {
    constexpr int kPerWord = 8 / Decoder::kBits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = 2 * chunk + i / 2;
      quads[i / 2][i % 2] = Decoder::s8_quad(words[quad / kPerWord * 2 + i % 2], quad % kPerWord);
    }
  }

  __device__ Dots<int> dot(const Problem& problem, int64_t row, int k) const {
    const char* x = problem.staged.x + row * problem.staged.pitch + k + threadIdx.x % 4 * 4;
    Dots<int> dots{};
    add<int8_t>(dots, x);
    if constexpr (kPlanes == 2) {
      dots = {{256 * dots.codes[0], 256 * dots.codes[1]}, 256 * dots.ones};
      add<uint8_t>(dots, x + problem.staged.row_bytes);
    }
    return dots;
  }

  template <class Byte>
  __device__ void add(Dots<int>& dots, const char* x) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t inputs = *reinterpret_cast<const uint32_t*>(x + 16 * i);
      dots.codes[0] = ptx::dp4a<Byte>(quads[i][0], inputs, dots.codes[0]);
      dots.codes[1] = ptx::dp4a<Byte>(quads[i][1], inputs, dots.codes[1]);
      dots.ones = ptx::dp4a<Byte>(0x01010101 * kFactor, inputs, dots.ones);
    }
  }
};

// Reads x as it is or, if it was rounded to fp8, as bfloat16 from the workspace.
template <class Decoder>
struct FloatChunk {
  using Total = float;
  static constexpr int kFactor = 1;
  float values[8][2];  // [input][channel]

  __device__ FloatChunk(const uint32_t* words, int chunk) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int pair = 4 * chunk + i / 4;
      const uint32_t word = words[pair / Decoder::kPairs * 2 + i % 2];
      values[i / 2][i % 2] =
          Decoder::value(Decoder::field(word, pair % Decoder::kPairs, i / 2 % 2));
    }
  }

  __device__ Dots<float> dot(const Problem& problem, int64_t row, int k) const {
    const Matmul& matmul = problem.matmul;
    const Staged& staged = problem.staged;
    const DType dtype = staged.token_scales ? DType::kBF16 : matmul.x_dtype;
    const char* x = staged.x + row * staged.pitch;
    Dots<float> dots{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = k + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const float input = to_float(at < matmul.weights.k ? load_bits(x, dtype, at) : 0, dtype);
      dots.codes[0] = fmaf(values[i][0], input, dots.codes[0]);
      dots.codes[1] = fmaf(values[i][1], input, dots.codes[1]);
      dots.ones += input;
    }
    return dots;
  }
};

// kExact: there are no scales or zeros along K, so the whole sum stays an integer.
template <class Decoder, class Chunk, bool kExact>
__global__ void __launch_bounds__(32 * kWarps) dp4a_kernel(const Problem problem) {
  using Total = std::conditional_t<kExact, typename Chunk::Total, float>;
  const Matmul& matmul = problem.matmul;
  const Staged& staged = problem.staged;
  const Weights& w = matmul.weights;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned batches = count_batches(matmul, kTokens);
  const Batch batch = find_batch<kTokens>(matmul, blockIdx.y, blockIdx.x % batches);
  const int row = blockIdx.x / batches, first_token = batch.first_token, tokens = batch.tokens;
  const int64_t matrix = batch.matrix;
  if (!batch.has_product()) {
    return write_zeros(matmul, batch, row * kTileN, kTileN, threadIdx.x, blockDim.x);
  }

  Total totals[kTokens][2] = {};
#pragma unroll 1
  for (int tile = warp; tile < w.k_tiles; tile += kWarps) {
    const int64_t index = (matrix * w.k_tiles + tile) * w.n_tiles + row;
    uint32_t words[Decoder::kLaneWords];
    Decoder::read_lane(words, TileAt{w.codes + index * Decoder::kTileWords}, lane);

#pragma unroll
    for (int c = 0; c < Decoder::kTileK / kChunkK; ++c) {
      const Chunk chunk(words, c);
      const int k = tile * Decoder::kTileK + c * kChunkK;
      const int64_t group = matrix * w.groups + min(k >> w.group_shift, w.groups - 1);
      auto per_group = [&](const uint16_t* values, uint32_t absent) {
        const int64_t at = (group * w.n_tiles + row) * kTileN / 2 + lane / 4;
        return unpack_halves(values ? reinterpret_cast<const uint32_t*>(values)[at] : absent);
      };
      const float2 scale = per_group(w.group_scales, kOnes<half>), zero = per_group(w.zeros, 0);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t >= tokens) break;
        const auto dots = chunk.dot(problem, batch.row(matmul, t), k);
        if constexpr (kExact) {
          totals[t][0] += dots.codes[0], totals[t][1] += dots.codes[1];
        } else {
          const float x_scale =
              staged.group_scales
                  ? staged.group_scales[group * staged.scale_pitch + first_token + t]
                  : 1;
          totals[t][0] += scale.x * x_scale * fmaf(-zero.x, dots.ones, dots.codes[0]);
          totals[t][1] += scale.y * x_scale * fmaf(-zero.y, dots.ones, dots.codes[1]);
        }
      }
    }
  }

  // Add up each channel's four lanes, and then the warps in order.
  __shared__ Total partials[kWarps][kTokens][kTileN];
#pragma unroll
  for (int i = 0; i < 2 * kTokens; ++i) {
    Total total = totals[i / 2][i % 2];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (lane % 4 == 0) partials[warp][i / 2][lane / 2 + i % 2] = total;
  }
  __syncthreads();
  const int t = threadIdx.x / kTileN, channel = row * kTileN + threadIdx.x % kTileN;
  if (t >= tokens || channel >= w.n) return;
  Total total = 0;
  for (const auto& of_warp : partials) total += of_warp[t][threadIdx.x % kTileN];

  const int64_t token = first_token + t, at = matrix * w.n + channel;
  const float token_scale =
      staged.token_scales ? staged.token_scales[matrix * staged.scale_pitch + token] : 1;
  const uint32_t bias = matmul.bias ? load_bits(matmul.bias, matmul.bias_dtype, at) : 0;
  store_float(matmul.out, matmul.out_dtype, batch.row(matmul, t) * w.n + channel,
              scale_and_bias(float(total) / Chunk::kFactor, w.channel_scales[at], token_scale,
                             to_float(bias, matmul.bias_dtype)));
}

using Function = void (*)(Problem);

template <class Decoder, int kPlanes>
Function integer_kernel(Span span) {
  using Chunk = IntegerChunk<Decoder, kPlanes>;
  return span == Span::kAll ? dp4a_kernel<Decoder, Chunk, true>
                            : dp4a_kernel<Decoder, Chunk, false>;
}

template <class Decoder>
Function select_kernel(const Plan& plan) {
  if constexpr (takes<Decoder>(Activations::kInt8)) {
    if (plan.encoding == Encoding::kInt8) return integer_kernel<Decoder, 1>(plan.span);
  }
  if constexpr (takes<Decoder>(Activations::kInt16)) {
    if (plan.encoding == Encoding::kInt16) return integer_kernel<Decoder, 2>(plan.span);
  }
  return dp4a_kernel<Decoder, FloatChunk<Decoder>, false>;
}

}  // namespace

template <class Decoder>
cudaError_t launch_dp4a(const Problem& problem, const Plan& plan, const Device& device,
                        cudaStream_t stream) {
  const Weights& w = problem.matmul.weights;
  const dim3 grid(count_batches(problem.matmul, kTokens) * w.n_tiles, problem.matmul.x_stack());
  return launch(select_kernel<Decoder>(plan), problem, {grid, 32 * kWarps}, device, stream);
}

template cudaError_t launch_dp4a<JAXQ_DECODER>(const Problem&, const Plan&, const Device&,
                                               cudaStream_t);

}  // namespace jaxq::cuda
