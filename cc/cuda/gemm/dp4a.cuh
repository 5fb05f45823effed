// The matmul for cards without suitable tensor cores: dp4a for integers, and plain multiply-adds
// for floats.
//
// A block multiplies one row of tiles by up to eight tokens, and its warps take turns along K. Lane
// 4g + t holds channels 2g and 2g + 1, and a quarter of each 32 inputs, as it would for mma.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/scales.cuh"

namespace jaxq::cuda::dp4a {

constexpr int kMaxWarps = 16, kMaxTokens = 8;

// A lane's part of the products over a chunk of kInputs, for each of its channels, and of the sum
// of x.
template <class T>
struct Dots {
  T codes[2], ones;
};

// Four is the type of four activations: uint32_t for int8, which take dp4a, and uint2 for int16,
// which take dp2a.
template <class Decoder, class Four, int kChunkInputs>
struct IntegerChunk {
  using Total = int64_t;
  static constexpr int kInputs = kChunkInputs, kFactor = Decoder::kByteFactor;
  uint32_t quads[kInputs / 16][2];  // [16 inputs][channel]

  __device__ IntegerChunk(const uint32_t* words, int chunk, const float*) {
    constexpr int kPerWord = 8 / Decoder::kBits;
#pragma unroll
    for (int i = 0; i < kInputs / 8; ++i) {
      const int quad = kInputs / 16 * chunk + i / 2;
      quads[i / 2][i % 2] = Decoder::s8_quad(words[quad / kPerWord * 2 + i % 2], quad % kPerWord);
    }
  }

  __device__ Dots<int> dot(const Operands& operands, int token, int k) const {
    const Four* x =
        reinterpret_cast<const Four*>(operands.staged_x(token)) + k / 4 + threadIdx.x % 4;
    Four inputs[kInputs / 16];
    Dots<int> dots{};
#pragma unroll
    for (int i = 0; i < kInputs / 16; ++i) {
      inputs[i] = x[4 * i];
      dots.codes[0] = ptx::dot_product(quads[i][0], inputs[i], dots.codes[0]);
      dots.codes[1] = ptx::dot_product(quads[i][1], inputs[i], dots.codes[1]);
    }
    if (has_zeros<Decoder>(operands.weights)) {
#pragma unroll
      for (Four four : inputs) dots.ones = ptx::dot_product(0x01010101 * kFactor, four, dots.ones);
    }
    return dots;
  }
};

// Reads x as it is or, if it was rounded to fp8, as WidenedE4m3 from the workspace.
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
    constexpr DType kWidened = std::is_same_v<WidenedE4m3, half> ? DType::kF16 : DType::kBF16;
    const DType dtype = operands.staged.token_scales ? kWidened : operands.matmul.x_dtype;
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

// The codes of one row that a warp takes in a turn.
template <class Decoder, int kInputs>
struct Turn {
  static constexpr int kTiles = kInputs / Decoder::kTileK, kTileBytes = 4 * Decoder::kTileWords;
  uint32_t words[kTiles * Decoder::kLaneWords];

  // The last tile stands in for those past K, which meet only zeros.
  __device__ Turn(const Operands& operands, int row, int k) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int tile = min(k / unsigned{Decoder::kTileK} + i, operands.weights.k_tiles - 1);
      Decoder::read_lane(words + i * Decoder::kLaneWords,
                         TileAt{operands.codes<Decoder>(tile, row)}, threadIdx.x % 32);
    }
  }

  __device__ static void prefetch(const Operands& operands, int row, int k) {
    constexpr int kLanes = 32 / kTiles;
    const int tile = k / unsigned{Decoder::kTileK} + threadIdx.x % 32 / kLanes;
    if (tile >= operands.weights.k_tiles) return;
    ptx::prefetch_to_l2(operands.codes<Decoder>(tile, row) +
                        threadIdx.x % kLanes * Decoder::kTileWords / kLanes);
    if (operands.weights.group_scales) {
      ptx::prefetch_to_l2(operands.group_scales<Decoder>(tile * Decoder::kTileK, row));
    }
  }
};

// kExact: there are no scales or zeros along K, so the whole sum stays an integer.
template <class Decoder, class Chunk, bool kExact, int kTokens>
__global__ void __launch_bounds__(32 * kMaxWarps, kTokens == 1 ? 2 : 1)
    kernel(JAXQ_GRID_CONSTANT const Problem problem) {
  using Total = std::conditional_t<kExact, typename Chunk::Total, float>;
  constexpr int kTurnK = std::max(Decoder::kTileK, Chunk::kInputs);
  using AnyTurn = Turn<Decoder, kTurnK>;
  const Matmul& matmul = problem.matmul;
  const Staged& staged = problem.staged;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), warps = blockDim.x / 32;
  if (matmul.group_sizes) ptx::wait_for_previous_kernel();
  const unsigned batches = kTokens == 1 ? 1 : count_batches(matmul, kTokens);
  const Operands operands(
      problem, kTokens == 1 ? dense_batch(matmul, blockIdx.y, 0, 1)
                            : find_batch<kTokens>(matmul, blockIdx.y, blockIdx.x % batches));
  const Weights& w = operands.weights;
  const int row = blockIdx.x / batches, tokens = kTokens == 1 ? 1 : operands.batch.tokens;
  if (kTokens > 1 && !operands.batch.has_product()) {
    return write_zeros(operands, row * kTileN, kTileN, threadIdx.x, blockDim.x);
  }

  const int stride = warps * kTurnK;
  AnyTurn::prefetch(operands, row, warp * kTurnK);
  const int channel = row * kTileN + threadIdx.x % kTileN;
  const Epilogue epilogue(operands, channel);
  ptx::wait_for_previous_kernel();

  Total totals[kTokens][2] = {};
#pragma unroll 1
  for (int first = warp * kTurnK; first < w.k; first += stride) {
    const AnyTurn turn(operands, row, first);
    AnyTurn::prefetch(operands, row, first + stride);
#pragma unroll
    for (int c = 0; c < kTurnK / Chunk::kInputs; ++c) {
      const Chunk chunk(turn.words, c, operands.levels());
      const int k = first + c * Chunk::kInputs;
      const auto [scale, zero] =
          load_group<Decoder>(w, operands.group_index(k, row) + lane / 4 * 2);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t >= tokens) break;
        const float x_scale = !kExact && staged.group_scales ? operands.x_scales(k)[t] : 1;
        const auto dots = chunk.dot(operands, t, k);
        if constexpr (kExact) {
          totals[t][0] += dots.codes[0], totals[t][1] += dots.codes[1];
        } else {
          totals[t][0] =
              fmaf(scale.x * x_scale, fmaf(-zero.x, dots.ones, dots.codes[0]), totals[t][0]);
          totals[t][1] =
              fmaf(scale.y * x_scale, fmaf(-zero.y, dots.ones, dots.codes[1]), totals[t][1]);
        }
      }
    }
  }

  // Add up each channel's four lanes, and then the warps in order.
  const int t = threadIdx.x / kTileN;
  const float token_scale = staged.token_scales && t < tokens ? operands.token_scales()[t] : 1;
  __shared__ Total partials[kMaxWarps][kTokens][kTileN];
#pragma unroll
  for (int i = 0; i < 2 * kTokens; ++i) {
    Total total = totals[i / 2][i % 2];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (lane % 4 == 0) partials[warp][i / 2][lane / 2 + i % 2] = total;
  }
  __syncthreads();
  if (t >= tokens || channel >= w.n) return;
  Total total = 0;
#pragma unroll 4
  for (int i = 0; i < warps; ++i) total += partials[i][t][threadIdx.x % kTileN];

  const float factor = (w.group_scales ? 1 / kHeadroom<Decoder, float> : 1) / Chunk::kFactor;
  epilogue.write(matmul, operands.out_index(t, channel), total, factor, token_scale);
}

using Function = void (*)(Problem);

// A lone token leaves registers for more warps.
template <class Decoder, class Four>
Function integer_kernel(Span span, bool lone_token) {
  using Long = IntegerChunk<Decoder, Four, kPadK>;
  if (span == Span::kSmall) {
    return kernel<Decoder, IntegerChunk<Decoder, Four, kSmallestQuantizedGroup>, false, kMaxTokens>;
  }
  if (lone_token)
    return span == Span::kAll ? kernel<Decoder, Long, true, 1> : kernel<Decoder, Long, false, 1>;
  return span == Span::kAll ? kernel<Decoder, Long, true, kMaxTokens>
                            : kernel<Decoder, Long, false, kMaxTokens>;
}

template <class Decoder>
Function select_kernel(const Plan& plan, bool lone_token) {
  if constexpr (takes<Decoder>(Activations::kInt8)) {
    if (plan.encoding == Encoding::kInt8)
      return integer_kernel<Decoder, uint32_t>(plan.span, lone_token);
  }
  if constexpr (takes<Decoder>(Activations::kInt16)) {
    if (plan.encoding == Encoding::kWholeInt16)
      return integer_kernel<Decoder, uint2>(plan.span, lone_token);
  }
  return plan.span == Span::kTiny ? kernel<Decoder, FloatChunk<Decoder, 16>, false, kMaxTokens>
                                  : kernel<Decoder, FloatChunk<Decoder, 32>, false, kMaxTokens>;
}

// Enough to fill a large GPU. They fix the order of summation, so they must not depend on M.
inline int choose_warps(const Weights& w) { return w.n_tiles <= 256 ? kMaxWarps : kMaxWarps / 2; }

template <class Decoder>
cudaError_t run(const Problem& problem, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const Matmul& matmul = problem.matmul;
  const dim3 grid(count_batches(matmul, kMaxTokens) * matmul.weights.n_tiles, matmul.x_stack());
  return launch(select_kernel<Decoder>(plan, matmul.m == 1 && !matmul.group_sizes), problem,
                {grid, 32 * choose_warps(matmul.weights), 0, 0, plan.follows_own_kernel()}, device,
                stream);
}

}  // namespace jaxq::cuda::dp4a
