// The pass before a matmul: quantizes, converts or aligns the activations, into the workspace.
#include <algorithm>

#include "cuda/inputs.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kMaxThreads = 512;

// Up to this many tokens, latency is all that counts, so many blocks share each of them.
constexpr int kFewTokens = 32;

// The blocks of a token take turns along K, where each thread holds kRuns runs of eight inputs in
// registers. Finding the token's peak takes a read of all that a block does not hold.
template <class Encoder, bool kAlignedBF16, int kRuns>
__global__ void __launch_bounds__(kMaxThreads) stage_kernel(const Problem problem) {
  ptx::let_next_kernel_start();
  const Matmul& matmul = problem.matmul;
  const Staged& staged = problem.staged;
  const Weights& w = matmul.weights;
  const Inputs x(matmul, kAlignedBF16);
  const Scaling<Encoder> scaling{matmul};
  const int64_t matrix = blockIdx.y, token = blockIdx.x, row = matrix * matmul.m + token;
  const int stride = 8 * blockDim.x, held = kRuns * stride;

  Inputs::Raw runs[kRuns];
  auto fetch = [&](int k) {
#pragma unroll
    for (Inputs::Raw& run : runs) run = x.fetch(row, k), k += stride;
  };
  const int first = blockIdx.z * held + 8 * threadIdx.x;
  fetch(first);

  uint32_t peak = 0;
  if (scaling.needs_token_peak()) {
    __shared__ uint32_t peaks[kMaxThreads / 32];
    peak = x.peak_bits(row, (blockIdx.z ? 0 : held) + 8 * threadIdx.x, stride);
#pragma unroll
    for (const Inputs::Raw& run : runs) peak = max(peak, x.peak_bits(run));
    peak = max_over_lanes(peak, 32);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    peak = max_over_lanes(threadIdx.x % 16 < blockDim.x / 32 ? peaks[threadIdx.x % 16] : 0, 16);
  }
  if (Encoder::kScaled && first == 0) {
    staged.token_scales_of(matrix)[token] = scaling.token_scale(row, peak);
  }

  const int padded_k = ceil_div(w.k, kPadK) * kPadK;
  auto encode = [&](const Inputs::Raw& raw, int k) {
    float values[8];
    x.unpack(values, raw);
    const float scale = scaling.apply(values, peak);
    char* target = const_cast<char*>(staged.x) + row * staged.pitch;
    Encoder::store({target, k, staged.row_bytes, k < padded_k}, values);
    if (scaling.per_group() && k < w.k && (k & ((1 << w.group_shift) - 1)) == 0) {
      staged.group_scales_of(matrix, k >> w.group_shift)[token] = scale;
    }
  };
  // The bound is the same for a whole warp, whose lanes trade values.
#pragma unroll 1
  for (int k = first; (k & ~255) < padded_k; k += held * gridDim.z) {
    if (k != first) fetch(k);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) encode(runs[i], k + i * stride);
  }
}

}  // namespace

cudaError_t stage_inputs(Problem& problem, Encoding encoding, void* workspace, const Device& device,
                         cudaStream_t stream) {
  using E = Encoding;
  const Matmul& matmul = problem.matmul;
  const Weights& w = matmul.weights;
  const bool aligned_bf16 = matmul.x_dtype == DType::kBF16 && Inputs::is_aligned(matmul);
  const bool few = aligned_bf16 && matmul.x_stack() * matmul.m <= kFewTokens;
  const int runs = few ? 1 : aligned_bf16 ? 4 : 2;
  const int threads = std::min(kMaxThreads, 32 * ceil_div(w.k, 32 * 8 * runs));
  const int blocks = few ? std::min(8, ceil_div(w.k, 8 * threads)) : 1;
  const auto kernel =
      visit_encoding<E::kBF16, E::kF16, E::kSplitFloat, E::kScaledF16, E::kInt8, E::kInt16,
                     E::kWholeInt16, E::kInt4, E::kE4m3, E::kE4m3InBF16>(encoding, [&](auto tag) {
        using Encoder = typename decltype(tag)::Type;
        Staged& staged = problem.staged = {};
        staged.x = static_cast<char*>(workspace);
        staged.row_bytes = ceil_div(w.k, kPadK) * int64_t{Encoder::bytes(kPadK)};
        staged.pitch = Encoder::kPlanes * staged.row_bytes;
        staged.scale_pitch = ceil_div(matmul.m, 4) * 4;
        staged.groups = w.groups;
        auto* scales =
            static_cast<float*>(workspace) + matmul.x_stack() * matmul.m * staged.pitch / 4;
        if (Encoder::kScaled) staged.token_scales = scales;
        if (Encoder::kQuantized && w.group_scales) {
          staged.group_scales = scales + matmul.x_stack() * staged.scale_pitch;
        }
        return few            ? stage_kernel<Encoder, true, 1>
               : aligned_bf16 ? stage_kernel<Encoder, true, 4>
                              : stage_kernel<Encoder, false, 2>;
      });
  return launch(kernel, problem, {dim3(matmul.m, matmul.x_stack(), blocks), threads}, device,
                stream);
}

}  // namespace jaxq::cuda
