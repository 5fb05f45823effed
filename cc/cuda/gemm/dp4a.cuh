// The matmul for cards without suitable tensor cores: dp4a for integers, and plain multiply-adds
// for floats.
//
// A block multiplies one row of tiles by eight tokens, and its warps take turns at the tiles. Lane
// 4g + t holds channels 2g and 2g + 1, and a quarter of each 32 inputs, as it would for mma.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/scales.cuh"

namespace jaxq::cuda::dp4a {

constexpr int kWarps = 8, kTokens = 8;

// A lane's part of the products over a chunk of kInputs, for each of its channels, and of the sum
// of x.
template <class T>
struct Dots {
  T codes[2], ones;
};

template <class Decoder, int kPlanes>
struct IntegerChunk {
  using Total = int64_t;
  static constexpr int kInputs = 32, kFactor = Decoder::kByteFactor;
  uint32_t quads[2][2];  // [16 inputs][channel]

  __device__ IntegerChunk(const uint32_t* words, int chunk, const float*) {
    constexpr int kPerWord = 8 / Decoder::kBits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = 2 * chunk + i / 2;
      quads[i / 2][i % 2] = Decoder::s8_quad(words[quad / kPerWord * 2 + i % 2], quad % kPerWord);
    }
  }

  __device__ Dots<int> dot(const Operands& operands, int token, int k) const {
    const char* x = operands.staged_x(token) + k + threadIdx.x % 4 * 4;
    Dots<int> dots{};
    add<int8_t>(dots, x);
    if constexpr (kPlanes == 2) {
      dots = {{256 * dots.codes[0], 256 * dots.codes[1]}, 256 * dots.ones};
      add<uint8_t>(dots, x + operands.staged.row_bytes);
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
template <class Decoder, int kChunkInputs>
struct FloatChunk {
  using Total = float;
  static constexpr int kInputs = kChunkInputs, kFactor = 1;
  float values[kInputs / 4][2];  // [input][channel]

  __device__ FloatChunk(const uint32_t* words, int chunk, const float* levels) {
#pragma unroll
    for (int i = 0; i < kInputs / 2; ++i) {
      const int pair = kInputs / 8 * chunk + i / 4;
      const uint32_t word = words[pair / Decoder::kPairs * 2 + i % 2];
      values[i / 2][i % 2] =
          level<Decoder>(Decoder::field(word, pair % Decoder::kPairs, i / 2 % 2), levels);
    }
  }

  __device__ Dots<float> dot(const Operands& operands, int token, int k) const {
    const DType dtype = operands.staged.token_scales ? DType::kBF16 : operands.matmul.x_dtype;
    const char* x = operands.staged_x(token);
    Dots<float> dots{};
#pragma unroll
    for (int i = 0; i < kInputs / 4; ++i) {
      const int at = k + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const float input = to_float(at < operands.weights.k ? load_bits(x, dtype, at) : 0, dtype);
      dots.codes[0] = fmaf(values[i][0], input, dots.codes[0]);
      dots.codes[1] = fmaf(values[i][1], input, dots.codes[1]);
      dots.ones += input;
    }
    return dots;
  }
};

struct Group {
  float2 scale = {1, 1}, zero = {0, 0};
};

// Of two neighbouring channels, at Weights::group_index.
template <class Decoder>
__device__ __forceinline__ Group load_group(const Weights& w, int64_t index) {
  auto halves = [&](const void* array) {
    return unpack_halves(static_cast<const uint32_t*>(array)[index / 2]);
  };
  Group group;
  if (w.group_scales) {
    const float2 scale = Decoder::kScaleBytes == 2 ? halves(w.group_scales)
                                                   : float2{group_scale<Decoder>(w, index),
                                                            group_scale<Decoder>(w, index + 1)};
    group.scale = {scale.x * kHeadroom<Decoder, float>, scale.y * kHeadroom<Decoder, float>};
  }
  if (has_zeros<Decoder>(w)) group.zero = halves(w.zeros);
  return group;
}

// kExact: there are no scales or zeros along K, so the whole sum stays an integer.
template <class Decoder, class Chunk, bool kExact>
__global__ void __launch_bounds__(32 * kWarps) kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  using Total = std::conditional_t<kExact, typename Chunk::Total, float>;
  const Matmul& matmul = problem.matmul;
  const Staged& staged = problem.staged;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned batches = count_batches(matmul, kTokens);
  const Operands operands(problem, find_batch<kTokens>(matmul, blockIdx.y, blockIdx.x % batches));
  const Weights& w = operands.weights;
  const int row = blockIdx.x / batches, tokens = operands.batch.tokens;
  if (!operands.batch.has_product()) {
    return write_zeros(operands, row * kTileN, kTileN, threadIdx.x, blockDim.x);
  }

  Total totals[kTokens][2] = {};
#pragma unroll 1
  for (int tile = warp; tile < w.k_tiles; tile += kWarps) {
    uint32_t words[Decoder::kLaneWords];
    Decoder::read_lane(words, TileAt{operands.codes<Decoder>(tile, row)}, lane);

#pragma unroll
    for (int c = 0; c < Decoder::kTileK / Chunk::kInputs; ++c) {
      const Chunk chunk(words, c, operands.levels());
      const int k = tile * Decoder::kTileK + c * Chunk::kInputs;
      const auto [scale, zero] =
          load_group<Decoder>(w, operands.group_index(k, row) + lane / 4 * 2);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t >= tokens) break;
        const auto dots = chunk.dot(operands, t, k);
        if constexpr (kExact) {
          totals[t][0] += dots.codes[0], totals[t][1] += dots.codes[1];
        } else {
          const float x_scale = staged.group_scales ? operands.x_scales(k)[t] : 1;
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

  const float factor = (w.group_scales ? 1 / kHeadroom<Decoder, float> : 1) / Chunk::kFactor;
  const float token_scale = staged.token_scales ? operands.token_scales()[t] : 1;
  Epilogue(operands, channel)
      .write(matmul, operands.out_index(t, channel), total, factor, token_scale);
}

using Function = void (*)(Problem);

template <class Decoder, int kPlanes>
Function integer_kernel(Span span) {
  using Chunk = IntegerChunk<Decoder, kPlanes>;
  return span == Span::kAll ? kernel<Decoder, Chunk, true> : kernel<Decoder, Chunk, false>;
}

template <class Decoder>
Function select_kernel(const Plan& plan) {
  if constexpr (takes<Decoder>(Activations::kInt8)) {
    if (plan.encoding == Encoding::kInt8) return integer_kernel<Decoder, 1>(plan.span);
  }
  if constexpr (takes<Decoder>(Activations::kInt16)) {
    if (plan.encoding == Encoding::kInt16) return integer_kernel<Decoder, 2>(plan.span);
  }
  return plan.span == Span::kTiny ? kernel<Decoder, FloatChunk<Decoder, 16>, false>
                                  : kernel<Decoder, FloatChunk<Decoder, 32>, false>;
}

template <class Decoder>
cudaError_t run(const Problem& problem, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const Weights& w = problem.matmul.weights;
  const dim3 grid(count_batches(problem.matmul, kTokens) * w.n_tiles, problem.matmul.x_stack());
  return launch(select_kernel<Decoder>(plan), problem, {grid, 32 * kWarps}, device, stream);
}

}  // namespace jaxq::cuda::dp4a
