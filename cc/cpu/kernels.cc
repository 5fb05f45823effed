// Runs a kernel over one block. Compiled once per instruction set, which JAXQ_ISA names.
#include "cpu/kernels.h"

#include "cpu/epilogue.h"
#include "cpu/integer.h"
#include "cpu/panel.h"
#include "cpu/sparse.h"
#include "cpu/streaming.h"
#include "cpu/unpack/choose.h"

namespace jaxq::cpu::JAXQ_ISA {
namespace {

JAXQ_INLINE Floats load_sums(const float* sums) { return load<Floats>(sums); }

JAXQ_INLINE Floats load_sums(const double* sums) {
  Floats rounded;
  for (int lane = 0; lane < kLanes; ++lane) rounded[lane] = float(sums[lane]);
  return rounded;
}

// Fills Scratch::sums, as [region across][token][Kernel::kChannels].
template <class Kernel, class Unpacker>
JAXQ_NOINLINE void sum_block(const Unpacker& unpacker, const Operands& operands,
                             const Scratch& scratch, Inputs& inputs) {
  auto* x = static_cast<typename Kernel::Input*>(scratch.x);
  auto* sums = static_cast<typename Kernel::Sum*>(scratch.sums);
  const int tokens = operands.block.tokens;
  const int channels = ceil_div(operands.block.channels, Kernel::kChannels) * Kernel::kChannels;
  do {
    std::memset(sums, 0, sizeof *sums * tokens * channels);
    for (int k = 0; k < operands.weights.k; k += kDepth) {
      inputs.gather(k, x);
      for_each_region(operands, k, Kernel::kChannels, [&](const Region& region) {
        Kernel::accumulate(unpacker, region, x, tokens, sums + region.corner.channel * tokens);
      });
    }
  } while (inputs.must_start_again());
}

template <class Kernel>
void multiply_block(const Operands& operands, const Scratch& scratch) {
  Inputs inputs(operands);
  auto sum = [&](const auto& unpacker) { sum_block<Kernel>(unpacker, operands, scratch, inputs); };
  if constexpr (std::is_same_v<Kernel, IntegerKernel>) {
    visit_pairs(operands, sum);
  } else {
    visit_levels(operands, sum);
  }
  const auto* sums = static_cast<const typename Kernel::Sum*>(scratch.sums);
  write_results(operands, inputs, [sums, tokens = operands.block.tokens](int token, int channel) {
    const int in_region = channel % Kernel::kChannels;
    return load_sums(sums + (channel - in_region) * tokens + token * Kernel::kChannels + in_region);
  });
}

// Writes a region's weights, transposed and scaled.
JAXQ_NOINLINE void write_panel(const Panel& panel, const Region& region, float* out) {
  const Weights& w = region.operands.weights;
  const int channels = min(kPanelChannels, region.operands.block.channels - region.corner.channel);
  for (int i = 0, depth = region.depth(); i < channels; ++i) {
    const int64_t row = region.operands.channel_index(region.corner.channel + i);
    const float scale = w.channel_scales[row];
    float* weights = out + row * w.k + region.corner.k;
    for (int k = 0; k < depth; ++k) weights[k] = panel[k][i / kLanes][i % kLanes] * scale;
  }
}

void dequantize_block(const WeightOperands& operands, float* out) {
  alignas(kCacheLine) Panel panel;
  visit_levels(operands, [&](const auto& unpacker) {
    for (int k = 0; k < operands.weights.k; k += kDepth) {
      for_each_region(operands, k, kPanelChannels, [&](const Region& region) {
        decode_panel(unpacker, region, panel);
        write_panel(panel, region, out);
      });
    }
  });
}

template <class Kernel>
constexpr MatmulKernel kTiled{multiply_block<Kernel>, sizeof(typename Kernel::Sum)};

}  // namespace

const Kernels kKernels = {kTiled<StreamingKernel>,
                          kTiled<PanelKernel>,
                          kTiled<IntegerKernel>,
                          {sparse_block, sizeof(float)},
                          dequantize_block};

}  // namespace jaxq::cpu::JAXQ_ISA
