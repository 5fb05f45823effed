// The pass before a GEMM: quantizes, converts or aligns the activations, into the workspace.
#include "cuda/inputs.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda {
namespace {

constexpr int kThreads = 256;

// A block per token. It reads the row twice, but the second time from the cache.
template <class Operand>
__global__ void __launch_bounds__(kThreads) stage_kernel(const gemm::Problem problem) {
  const Matmul& matmul = problem.matmul;
  const gemm::Staged& staged = problem.staged;
  const Weights& w = matmul.weights;
  const Inputs x(matmul);
  const Scaling<Operand> scaling{matmul};
  const int64_t matrix = blockIdx.y, token = blockIdx.x, row = matrix * matmul.m + token;
  constexpr int kStride = 8 * kThreads;

  uint32_t peak = 0;
  if (scaling.needs_token_peak()) {
    __shared__ uint32_t peaks[kThreads / 32];
    peak = max_over_lanes(x.peak_bits(row, 8 * threadIdx.x, kStride), 32);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    for (uint32_t of_warp : peaks) peak = max(peak, of_warp);
  }
  if (Operand::kScaled && threadIdx.x == 0) {
    const_cast<float*>(staged.token_scales)[matrix * staged.scale_pitch + token] =
        scaling.token_scale(row, peak);
  }

  const int padded_k = ceil_div(w.k, gemm::kPadK) * gemm::kPadK;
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
  for (int k = 8 * threadIdx.x; (k & ~255) < padded_k; k += 2 * kStride) {
    const Inputs::Raw first = x.fetch(row, k), second = x.fetch(row, k + kStride);
    encode(first, k);
    encode(second, k + kStride);
  }
}

}  // namespace

cudaError_t stage_inputs(gemm::Problem& problem, Encoding encoding, void* workspace,
                         const Device& device, cudaStream_t stream) {
  using E = Encoding;
  const Matmul& matmul = problem.matmul;
  const Weights& w = matmul.weights;
  const auto kernel =
      visit_encoding<E::kBF16, E::kF16, E::kScaledF16, E::kInt8, E::kInt16, E::kInt4, E::kE4m3,
                     E::kE4m3InBF16>(encoding, [&](auto tag) {
        using Operand = typename decltype(tag)::Type;
        gemm::Staged& staged = problem.staged = {};
        staged.x = static_cast<char*>(workspace);
        staged.row_bytes = ceil_div(w.k, gemm::kPadK) * int64_t{Operand::bytes(gemm::kPadK)};
        staged.pitch = Operand::kPlanes * staged.row_bytes;
        staged.scale_pitch = ceil_div(matmul.m, 4) * 4;
        auto* scales = reinterpret_cast<const float*>(staged.x + w.stack * matmul.m * staged.pitch);
        if (Operand::kScaled) staged.token_scales = scales;
        if (Operand::kQuantized && w.group_scales) {
          staged.group_scales = scales + w.stack * staged.scale_pitch;
        }
        return &stage_kernel<Operand>;
      });
  return launch(kernel, problem, {dim3(matmul.m, w.stack), kThreads}, device, stream);
}

}  // namespace jaxq::cuda
