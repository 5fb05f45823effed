// Launches the decode kernel.
#pragma once

#include "cuda/decode/kernel.cuh"
#include "cuda/launch.cuh"

namespace jaxq::cuda::decode {

using Function = void (*)(Params);

template <class Decoder, class Encoder, bool kExact, class AnyParams = Params>
auto select_size(int64_t tokens) {
  return tokens <= kTileTokens ? kernel<Decoder, Encoder, 1, kExact, AnyParams>
                               : kernel<Decoder, Encoder, 2, kExact, AnyParams>;
}

template <class Decoder>
Function select_kernel(const Plan& plan, int64_t tokens) {
  using E = Encoding;
  return visit_encoding<E::kBF16, E::kF16, E::kScaledF16, E::kSplitFloat, E::kInt8, E::kInt16,
                        E::kE4m3InBF16>(plan.encoding, [&](auto tag) -> Function {
    using Encoder = typename decltype(tag)::Type;
    if constexpr (takes<Decoder>(Encoder::kActivations) &&
                  !(Decoder::kHasTable && Encoder::kPlanes == 2)) {
      if constexpr (std::is_same_v<typename Encoder::Sum, int>) {
        if (plan.span == Span::kAll) return select_size<Decoder, Encoder, true>(tokens);
      }
      return select_size<Decoder, Encoder, false>(tokens);
    }
    return nullptr;
  });
}

inline LaunchShape shape_of(const Plan& plan, dim3 clusters, const Device& device) {
  const Geometry& g = plan.decode;
  const dim3 grid(clusters.x << g.log_cluster, clusters.y, clusters.z);
  const int cluster = device.architecture >= 90 ? 1 << g.log_cluster : 0;
  LaunchShape shape{grid, 32 * g.warps(), plan.decode_layout.bytes, cluster,
                    plan.follows_own_kernel()};
  // Blocks that start early would crowd the multiprocessors that are free first, and leave others
  // idle. Taking half of the shared memory keeps them apart. Larger clusters might then not all
  // fit.
  const bool is_one_wave = int64_t{grid.x} * grid.y * grid.z <= device.multiprocessors;
  if (shape.starts_early && is_one_wave && cluster == 2) {
    shape.shared_bytes = std::max(shape.shared_bytes, device.shared_bytes / 2);
  }
  return shape;
}

template <class Decoder>
cudaError_t run(const Problem& problem, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const Matmul& matmul = problem.matmul;
  const Geometry& g = plan.decode;
  const dim3 clusters(ceil_div(matmul.weights.n_tiles, g.rows), matmul.x_stack(),
                      count_batches(matmul, kMaxTokens));
  return launch(select_kernel<Decoder>(plan, matmul.m), {problem, g, plan.decode_layout},
                shape_of(plan, clusters, device), device, stream);
}

template <class Decoder>
cudaError_t run(const FusedProblem& problem, const Plan& plan, const Device& device,
                cudaStream_t stream) {
  const FusedMatmul& fused = problem.fused;
  FusedParams params{plan.decode, plan.decode_layout, {}, problem};
  int clusters = 0;
  for (int part = 0; part < kMaxParts; ++part) {
    params.first_clusters[part] = clusters;
    if (part >= fused.count >> plan.decode.log_sides) continue;
    clusters += ceil_div(ceil_div(fused.parts[part].weights.n, kTileN), plan.decode.rows);
  }
  const int m = fused.parts[0].m;
  const dim3 grid =
      fused.choices ? dim3(clusters, m / fused.rows_per_token, fused.rows_per_token) : clusters;
  const auto function =
      select_size<Decoder, Encoder<Encoding::kBF16>, false, FusedParams>(fused.choices ? 1 : m);
  return launch(function, params, shape_of(plan, grid, device), device, stream);
}

}  // namespace jaxq::cuda::decode
