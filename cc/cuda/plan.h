// Chooses a kernel and its geometry. Pure host code, so it is tested without a GPU.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/decode/geometry.h"
#include "cuda/gemm/geometry.h"
#include "cuda/staged.h"
#include "cuda/sub1/geometry.h"

namespace jaxq::cuda {

struct Device {
  int architecture;  // That the running code was compiled for: compute capability times ten.
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  bool has_wgmma;
};

enum class Kernel { kAuto, kDecode, kWgmma, kMma, kDp4a, kGather, kDequantize };

std::optional<Kernel> find_kernel(std::string_view name);

const char* kernel_name(Kernel kernel);

// All that the choice may depend on.
struct Workload {
  FormatId format;
  DType x_dtype;
  Activations activations;
  int64_t stack, m;
  int n, k;
  int group_size;
  bool has_zeros;
  bool ragged = false;       // Whether the stack's matrices share the m tokens between them.
  bool x_is_aligned = true;  // Whether x starts at a multiple of 16 bytes.
  bool has_workspace = true;
  bool fused = false;
  int parts = 1;        // Of a fused call without a gate. They share out n, in whole tiles.
  bool gated = false;   // Whether two matrices of n channels give one result.
  bool chosen = false;  // Whether the stack stands for rows that each choose an expert.
  int part_channels[kMaxParts] = {};   // Of a fused call.
  int64_t exchange_bytes = INT64_MAX;  // The most that a GEMM may have for its partial sums.

  // How many tiles of `channels` lie across the result.
  int columns(int channels) const {
    int count = fused ? 0 : ceil_div(n, channels);
    for (int part : part_channels) count += ceil_div(part, channels);
    return count;
  }

  bool small_groups() const { return group_size != kPerChannel && group_size < 128; }
  int64_t x_stack() const { return ragged ? 1 : stack; }

  // If the call is ragged, these are a mean and a bound.
  int64_t tokens_per_matrix() const { return ragged ? ceil_div(m, stack) : m; }
  int64_t batches(int tokens) const {
    return x_stack() * count_batches(m, ragged ? stack : 0, tokens);
  }

  // A ragged call's groups are known only on the device. Routing is never even, so half of
  // the groups are taken to have 1.5 times the mean.
  int64_t likely_batches(int tokens) const {
    if (!ragged || m == 0) return batches(tokens);
    const int64_t experts = std::min(m, stack), mean = tokens_per_matrix();
    if (mean >= tokens) return m / tokens + experts / 2;
    return experts / 2 + ceil_div(experts, 2) * ceil_div(3 * mean, 2 * tokens);
  }
};

Workload workload_of(const Matmul& matmul);

struct Plan {
  Kernel kernel;
  const char* reason;
  Encoding encoding;
  Span span;
  int64_t workspace_per_token;  // For x_stack * (m + 3) tokens. 0 if there is no pass before.
  bool encodes_inputs;          // Whether the decode kernel does that pass's work itself.

  decode::Geometry decode;
  decode::Layout decode_layout;
  int max_warps;  // That the decode kernel's registers allow in a block.
  gemm::Geometry gemm;
  gemm::Layout gemm_layout;
  gather::Geometry gather;
  double nanoseconds;  // A GEMM's estimate.

  // For a caller to set, if the kernel before is ours, and writes only x or the group sizes.
  bool starts_early = false;

  // The workspace holds a GEMM's partial sums, and then any staged activations.
  int64_t workspace_bytes(const Workload& work) const {
    return gemm.exchange_bytes() + workspace_per_token * work.x_stack() * (work.m + 3);
  }

  bool follows_own_kernel() const { return starts_early || workspace_per_token > 0; }
};

// Throws std::invalid_argument if `forced` cannot do the work on the device.
Plan plan_matmul(const Workload& work, const Device& device, Kernel forced = Kernel::kAuto);

// Throws std::invalid_argument if no kernel can do it. Over 16 tokens, only the parts are fused.
Plan plan_fused_matmul(const FusedMatmul& fused, const Device& device, int64_t exchange_bytes = 0);

// Fill in the geometry of a plan whose encoding and span are set.
void plan_decode(Plan& plan, const Workload& work, const Device& device);
void plan_gemm(Plan& plan, const Workload& work, const Device& device);

// Nanoseconds, without the pass that prepares x. The GEMM's jobs must be set.
double estimate_gemm(const Plan& plan, const Workload& work, const Device& device);
double estimate_decode(const Workload& work, const Device& device);

// Why the plan was chosen, for users.
std::string describe(const Plan& plan);

}  // namespace jaxq::cuda
