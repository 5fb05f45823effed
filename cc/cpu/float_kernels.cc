// The matmul kernels that work in float32. Compiled once per width of vectors.
#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/panel.h"
#include "cpu/sparse.h"
#include "cpu/streaming.h"
#include "cpu/tokens.h"
#include "cpu/unpack/choose.h"

namespace jaxq::cpu::JAXQ_ISA {
namespace {

template <class Kernel, class Unpacker>
JAXQ_NOINLINE void sum_block(const Unpacker& unpacker, const Operands& operands,
                             const Tokens& tokens, float* sums) {
  for (int k = 0; k < operands.weights.k; k += kDepth) {
    const float* x = tokens.rows_at<FloatRow>(k)->values;
    for_each_region(operands, k, Kernel::kChannels, [&](const Region& region) {
      float* own = sums + region.corner.channel * tokens.pitch;
      Kernel::accumulate(unpacker, region, x, tokens.count, own);
    });
  }
}

template <class Kernel>
Sums multiply_block(const Operands& operands, const Tokens& tokens, const Scratch& scratch) {
  auto* sums = static_cast<float*>(scratch.sums);
  const int channels = ceil_div(operands.block.channels, Kernel::kChannels) * Kernel::kChannels;
  std::memset(sums, 0, sizeof *sums * tokens.pitch * channels);
  visit_levels(operands,
               [&](const auto& unpacker) { sum_block<Kernel>(unpacker, operands, tokens, sums); });
  return {sums, Kernel::kChannels};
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

void dequantize_block(const Operands& operands, float* out) {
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

}  // namespace

void install_floats(Kernels& kernels) {
  constexpr auto prepare = prepare_token<FloatRow>;
  kernels.streaming = {nullptr, prepare, multiply_block<StreamingKernel>, sizeof(FloatRow)};
  kernels.panel = {nullptr, prepare, multiply_block<PanelKernel>, sizeof(FloatRow)};
  kernels.sparse = {nullptr, prepare, multiply_sparse, sizeof(FloatRow)};
  kernels.sparse.own_bytes = sizeof(SparseScratch);
  kernels.finish = finish_block;
  kernels.dequantize = dequantize_block;
}

}  // namespace jaxq::cpu::JAXQ_ISA
