#include "cuda/plan.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>

namespace jaxq::cuda {
namespace {

constexpr const char* kKernelNames[] = {"auto", "decode", "wgmma",     "mma",
                                        "dp4a", "gather", "dequantize"};

// Each block of the decode kernel would encode x anew. Past this, a launch that does it once is
// cheaper. The result has the same bits either way.
constexpr int kMaxFusedTokens = 2;
static_assert(kMaxFusedTokens <= 4, "shared memory holds no more sums of squares");

constexpr int kMaxGridZ = 65535;
constexpr int kMostTokensToDecode = 96;

bool is_gemm(Kernel kernel) { return kernel == Kernel::kWgmma || kernel == Kernel::kMma; }

// Why `kernel` cannot do the work, or null.
const char* obstacle(Kernel kernel, const Workload& work, const Device& device) {
  if (kernel != Kernel::kDequantize && (kernel == Kernel::kGather) != (work.format == kSub1)) {
    return work.format == kSub1 ? "sub1 takes only gather and dequantize" : "it takes only sub1";
  }
  if (kernel == Kernel::kWgmma) {
    if (!device.has_wgmma) return "it needs a Hopper GPU, and a build for sm_90a";
    if (work.activations == Activations::kInt16) return "it does not take int16 activations";
  }
  if ((kernel == Kernel::kDecode || kernel == Kernel::kMma) && device.architecture < 75) {
    return "it needs sm_75 or later";
  }
  return nullptr;
}

// Whether unpacking for XLA's dot beats the mma kernel. In float32 the dot takes three passes. The
// data-centre cards from sm_90 on have faster instructions than mma, which only the dot uses.
bool dot_is_faster(const Workload& work, const Device& device) {
  if (work.ragged || work.activations != Activations::kFloat || work.x_dtype == DType::kF32) {
    return false;
  }
  if (device.architecture < 80) return work.m > 192;  // Turing's kernel has only small tiles.
  return work.m >= (device.architecture >= 90 && device.architecture < 120 ? 512 : 1024);
}

std::pair<Kernel, const char*> choose_kernel(const Workload& work, const Device& device) {
  const bool few_tokens = work.m <= decode::kMaxTokens;
  if (work.format == kSub1) {
    if (few_tokens || work.ragged) return {Kernel::kGather, "only non-zero weights are multiplied"};
    return {Kernel::kDequantize, "for more than 16 tokens, XLA's dot beats gathering"};
  }
  if (device.architecture < 75) {
    if (few_tokens || work.ragged || work.activations != Activations::kFloat) {
      return {Kernel::kDp4a, "the tensor-core kernels need sm_75 or later"};
    }
    return {Kernel::kDequantize, "before sm_75, XLA's dot serves many float tokens"};
  }
  if (few_tokens) return {Kernel::kDecode, "up to 16 tokens are bound by reading the weights"};
  const bool is_hopper = !obstacle(Kernel::kWgmma, work, device);
  if (work.ragged && work.tokens_per_matrix() <= decode::kMaxTokens / 2 &&
      work.batches(decode::kMaxTokens) <= kMaxGridZ) {
    // wgmma has fewer steps for each weight, but cannot split an expert's K.
    const int64_t tiles = work.likely_batches(decode::kMaxTokens) * work.columns(256);
    if (!is_hopper || 2 * tiles < 3 * device.multiprocessors) {
      return {Kernel::kDecode, "a few tokens for each expert are bound by reading the weights"};
    }
  }
  if (is_hopper) return {Kernel::kWgmma, "more than 16 tokens take the fused GEMM for Hopper"};
  if (dot_is_faster(work, device)) {
    return {Kernel::kDequantize, "for this many tokens, XLA's dot repays unpacking the weights"};
  }
  return {Kernel::kMma, "more than 16 tokens take the fused GEMM"};
}

Encoding choose_encoding(Kernel kernel, bool forced, const Workload& work, const Device& device) {
  const bool mma = kernel == Kernel::kMma;
  switch (work.activations) {
    case Activations::kFloat:
      if (work.x_dtype == DType::kF16) return Encoding::kF16;
      // Turing's tensor cores have no bfloat16.
      if (kernel != Kernel::kDp4a && device.architecture < 80) return Encoding::kScaledF16;
      if (work.x_dtype == DType::kF32) {
        // bfloat16 would keep too few bits of a table's levels.
        const bool splits = kernel == Kernel::kDecode && !format_info(work.format).has_table;
        return splits ? Encoding::kSplitFloat : Encoding::kScaledF16;
      }
      return Encoding::kBF16;
    case Activations::kInt16:
      return kernel == Kernel::kDp4a ? Encoding::kWholeInt16 : Encoding::kInt16;
    case Activations::kFp8:
      return kernel == Kernel::kWgmma || (mma && multiplies_fp8(device.architecture))
                 ? Encoding::kE4m3
                 : Encoding::kE4m3InBF16;
    case Activations::kInt4:
      // From sm_90 on the 4-bit mma is emulated, which is good only for testing it.
      if (mma && !work.small_groups() && (device.architecture < 90 || forced))
        return Encoding::kInt4;
      [[fallthrough]];
    default:
      return Encoding::kInt8;
  }
}

Span choose_span(Kernel kernel, const Workload& work) {
  if (is_gemm(kernel) && work.activations == Activations::kFloat) return Span::kAll;
  if (work.small_groups()) return work.group_size < 32 ? Span::kTiny : Span::kSmall;
  if (work.group_size != kPerChannel || work.has_zeros || work.activations == Activations::kFloat) {
    return Span::kScaled;
  }
  if (work.activations == Activations::kFp8) return Span::kPlain;
  // A GEMM sums in 32 bits, and its products reach 128 * 128, or 128 * 255 for int16's low byte.
  const int largest_product = work.activations == Activations::kInt16 ? 128 * 255 : 128 * 128;
  return is_gemm(kernel) && work.k > INT32_MAX / largest_product ? Span::kScaled : Span::kAll;
}

bool needs_encoding(const Plan& plan, const Workload& work) {
  if (work.activations != Activations::kFloat) return true;
  const bool aligned = work.x_is_aligned && work.k % 8 == 0;
  const bool converts = work.x_dtype == DType::kF32 || plan.encoding == Encoding::kScaledF16;
  return plan.kernel != Kernel::kDp4a && (converts || !aligned);
}

// Two blocks fit a multiprocessor.
gather::Geometry plan_gather(const Workload& work, const Device& device) {
  const int tokens = work.tokens_per_matrix() <= 1 ? 1 : gather::kMaxTokens;
  const int longest = (device.shared_bytes / 2 - 2048) / (4 * tokens);
  return {tokens, ceil_div(ceil_div(work.k, ceil_div(work.k, longest)), 8) * 8};
}

}  // namespace

std::optional<Kernel> find_kernel(std::string_view name) {
  for (size_t i = 0; i < std::size(kKernelNames); ++i) {
    if (name == kKernelNames[i]) return Kernel(i);
  }
  return std::nullopt;
}

const char* kernel_name(Kernel kernel) { return kKernelNames[int(kernel)]; }

Workload workload_of(const Matmul& matmul) {
  const Weights& w = matmul.weights;
  const int group_size = w.group_scales ? 1 << w.group_shift : kPerChannel;
  return {w.format,
          matmul.x_dtype,
          matmul.activations,
          w.stack,
          matmul.m,
          w.n,
          w.k,
          group_size,
          !!w.zeros,
          !!matmul.group_sizes,
          uintptr_t(matmul.x) % 16 == 0};
}

Plan plan_matmul(const Workload& work, const Device& device, Kernel forced) {
  Plan plan{forced, "it was asked for"};
  if (forced == Kernel::kAuto) {
    std::tie(plan.kernel, plan.reason) = choose_kernel(work, device);
  } else if (const char* cause = obstacle(forced, work, device)) {
    throw std::invalid_argument(std::string("the ") + kernel_name(forced) +
                                " kernel was asked for, but " + cause);
  }
  if (plan.kernel == Kernel::kGather) plan.gather = plan_gather(work, device);
  if (plan.kernel == Kernel::kGather || plan.kernel == Kernel::kDequantize) return plan;

  plan.encoding = choose_encoding(plan.kernel, forced != Kernel::kAuto, work, device);
  plan.span = choose_span(plan.kernel, work);
  const bool encodes = needs_encoding(plan, work);
  plan.encodes_inputs = encodes && plan.kernel == Kernel::kDecode &&
                        (work.m <= kMaxFusedTokens || work.ragged || !work.has_workspace);
  if (encodes && !plan.encodes_inputs) {
    const int groups = work.group_size == kPerChannel ? 1 : ceil_div(work.k, work.group_size);
    plan.workspace_per_token = workspace_per_token(plan.encoding, work.k, groups);
  }
  if (plan.kernel == Kernel::kDecode) plan_decode(plan, work, device);
  if (!is_gemm(plan.kernel)) return plan;

  plan_gemm(plan, work, device);
  if (forced == Kernel::kAuto && !work.ragged && work.m <= kMostTokensToDecode &&
      estimate_decode(work, device) < plan.nanoseconds) {
    plan = plan_matmul(work, device, Kernel::kDecode);
    plan.reason = "a GEMM of this size would be mostly start and end";
  }
  return plan;
}

Plan plan_fused_matmul(const FusedMatmul& fused, const Device& device, int64_t exchange_bytes) {
  Workload work = workload_of(fused.parts[0]);
  work.exchange_bytes = exchange_bytes;
  if (fused.choices) {
    if (work.m > kMaxGridZ) throw std::invalid_argument("too many rows choose their own expert");
    work.stack = work.m, work.m = 1, work.chosen = true;
  }
  const Kernel gemm = device.has_wgmma ? Kernel::kWgmma : Kernel::kMma;
  const Kernel kernel = work.m <= decode::kMaxTokens ? Kernel::kDecode : gemm;
  work.fused = true;
  work.gated = fused.gate != Gate::kNone;
  if (kernel == gemm && (work.gated || fused.norm.gain || fused.residual)) {
    throw std::invalid_argument("a norm, a gate and a residual are fused for up to 16 tokens");
  }
  if (device.architecture < 80) throw std::invalid_argument("a fused matmul needs sm_80 or later");
  work.parts = work.gated ? 1 : fused.count;
  for (int i = 0; i < work.parts; ++i) work.part_channels[i] = fused.parts[i].weights.n;
  work.n = work.columns(kTileN) * kTileN;

  Plan plan{kernel, "", Encoding::kBF16, choose_span(kernel, work)};
  plan.encodes_inputs = fused.norm.gain && work.m <= kMaxFusedTokens;
  if (fused.norm.gain && !plan.encodes_inputs) plan.workspace_per_token = 2 * int64_t{work.k} + 4;
  kernel == Kernel::kDecode ? plan_decode(plan, work, device) : plan_gemm(plan, work, device);
  return plan;
}

std::string describe(const Plan& plan) {
  std::string text = plan.reason;
  if (plan.kernel == Kernel::kDecode) {
    text += "; K is summed in " + std::to_string(1 << plan.decode.log_slices) + " slices";
  }
  if (const gemm::Geometry& g = plan.gemm; is_gemm(plan.kernel)) {
    text += "; tiles have " + std::to_string(g.tokens) + " tokens by " +
            std::to_string(g.rows * kTileN) + " channels";
    if (g.split > 1) text += ", and K is split " + std::to_string(g.split) + " ways";
    if (g.split > 1 && g.whole_jobs > 0) text += " in the last wave";
    if (g.peers > 1) text += "; pairs of blocks share the activations";
  }
  if (plan.workspace_per_token > 0) text += "; one pass before it prepares the activations";
  return text;
}

}  // namespace jaxq::cuda
