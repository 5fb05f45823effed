// The pass before a matmul: quantizes, converts or aligns the activations, into the workspace.
#include <algorithm>

#include "cuda/inputs.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kMaxThreads = 512;

// Runs of eight inputs that a thread keeps in registers.
template <bool kAlignedBF16>
constexpr int kRuns = kAlignedBF16 ? 4 : 2;

// A block per token. If the row does not fit its registers, the rest is read twice.
template <class Operand, bool kAlignedBF16>
__global__ void __launch_bounds__(kMaxThreads) stage_kernel(const Problem problem) {
  const Matmul& matmul = problem.matmul;
  const Staged& staged = problem.staged;
  const Weights& w = matmul.weights;
  const Inputs x(matmul, kAlignedBF16);
  const Scaling<Operand> scaling{matmul};
  const int64_t matrix = blockIdx.y, token = blockIdx.x, row = matrix * matmul.m + token;
  const int stride = 8 * blockDim.x, held = kRuns<kAlignedBF16> * stride;

  Inputs::Raw runs[kRuns<kAlignedBF16>];
  auto fetch = [&](int k) {
#pragma unroll
    for (Inputs::Raw& run : runs) run = x.fetch(row, k), k += stride;
  };
  fetch(8 * threadIdx.x);

  uint32_t peak = 0;
  if (scaling.needs_token_peak()) {
    __shared__ uint32_t peaks[kMaxThreads / 32];
    peak = x.peak_bits(row, held + 8 * threadIdx.x, stride);
#pragma unroll
    for (const Inputs::Raw& run : runs) peak = max(peak, x.peak_bits(run));
    peak = max_over_lanes(peak, 32);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    peak = max_over_lanes(threadIdx.x % 16 < blockDim.x / 32 ? peaks[threadIdx.x % 16] : 0, 16);
  }
  if (Operand::kScaled && threadIdx.x == 0) {
    const_cast<float*>(staged.token_scales)[matrix * staged.scale_pitch + token] =
        scaling.token_scale(row, peak);
  }

  const int padded_k = ceil_div(w.k, kPadK) * kPadK;
  auto encode = [&](const Inputs::Raw& raw, int k) {
    float values[8];
    x.unpack(values, raw);
    const float scale = scaling.apply(values, peak);
    char* target = const_cast<char*>(staged.x) + row * staged.pitch;
    Operand::store({target, k, staged.row_bytes, k < padded_k}, values);
    if (scaling.per_group() && k < w.k && (k & ((1 << w.group_shift) - 1)) == 0) {
      const int64_t group = matrix * w.groups + (k >> w.group_shift);
      const_cast<float*>(staged.group_scales)[group * staged.scale_pitch + token] = scale;
    }
  };
  // The bound is the same for a whole warp, whose lanes trade values.
#pragma unroll 1
  for (int k = 8 * threadIdx.x; (k & ~255) < padded_k; k += held) {
    if (k >= held) fetch(k);
#pragma unroll
    for (int i = 0; i < kRuns<kAlignedBF16>; ++i) encode(runs[i], k + i * stride);
  }
}

}  // namespace

cudaError_t stage_inputs(Problem& problem, Encoding encoding, void* workspace, const Device& device,
                         cudaStream_t stream) {
  using E = Encoding;
  const Matmul& matmul = problem.matmul;
  const Weights& w = matmul.weights;
  const bool aligned_bf16 = matmul.x_dtype == DType::kBF16 && Inputs::is_aligned(matmul);
  const int per_warp = 32 * 8 * (aligned_bf16 ? kRuns<true> : kRuns<false>);
  const int threads = std::min(kMaxThreads, 32 * ceil_div(w.k, per_warp));
  const auto kernel =
      visit_encoding<E::kBF16, E::kF16, E::kSplitFloat, E::kScaledF16, E::kInt8, E::kInt16,
                     E::kInt4, E::kE4m3, E::kE4m3InBF16>(encoding, [&](auto tag) {
        using Operand = typename decltype(tag)::Type;
        Staged& staged = problem.staged = {};
        staged.x = static_cast<char*>(workspace);
        staged.row_bytes = ceil_div(w.k, kPadK) * int64_t{Operand::bytes(kPadK)};
        staged.pitch = Operand::kPlanes * staged.row_bytes;
        staged.scale_pitch = ceil_div(matmul.m, 4) * 4;
        auto* scales = reinterpret_cast<const float*>(staged.x + w.stack * matmul.m * staged.pitch);
        if (Operand::kScaled) staged.token_scales = scales;
        if (Operand::kQuantized && w.group_scales) {
          staged.group_scales = scales + w.stack * staged.scale_pitch;
        }
        return aligned_bf16 ? stage_kernel<Operand, true> : stage_kernel<Operand, false>;
      });
  return launch(kernel, problem, {dim3(matmul.m, w.stack), threads}, device, stream);
}

}  // namespace jaxq::cuda
