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
JAXQ_NOINLINE void sum_block(const Unpacker& unpacker, const Weights& w, const Block& block,
                             const Scratch& scratch, Inputs& inputs) {
  auto* x = static_cast<typename Kernel::Input*>(scratch.x);
  auto* sums = static_cast<typename Kernel::Sum*>(scratch.sums);
  const int channels = ceil_div(block.channels, Kernel::kChannels) * Kernel::kChannels;
  do {
    std::memset(sums, 0, sizeof *sums * block.tokens * channels);
    for (int begin = 0; begin < w.k; begin += kDepth) {
      inputs.gather(begin, x);
      for (int i = 0; i < channels; i += Kernel::kChannels) {
        const Region region =
            region_at(w, block, {block.first_channel + i, begin}, Kernel::kChannels);
        Kernel::accumulate(unpacker, region, x, block.tokens, sums + i * block.tokens);
      }
    }
  } while (inputs.must_start_again());
}

template <class Kernel>
void multiply_block(const Matmul& matmul, const Block& block, const Scratch& scratch) {
  Inputs inputs(matmul, block);
  auto sum = [&](const auto& unpacker) {
    sum_block<Kernel>(unpacker, matmul.weights, block, scratch, inputs);
  };
  if constexpr (std::is_same_v<Kernel, IntegerKernel>) {
    visit_pairs(matmul.weights, sum);
  } else {
    visit_levels(matmul.weights, block.matrix, sum);
  }
  const auto* sums = static_cast<const typename Kernel::Sum*>(scratch.sums);
  write_outputs(matmul, block, inputs, [sums, tokens = block.tokens](int token, int i) {
    const int in_region = i % Kernel::kChannels;
    return load_sums(sums + (i - in_region) * tokens + token * Kernel::kChannels + in_region);
  });
}

// Writes a panel's first `channels`, transposed and scaled.
JAXQ_NOINLINE void write_panel(const Panel& panel, const Region& region, int channels, void* out) {
  const Weights& w = region.weights;
  for (int i = 0, depth = region.depth(); i < channels; ++i) {
    const int64_t row = region.matrix * w.n + region.corner.channel + i;
    const float scale = w.channel_scales[row];
    float* weights = static_cast<float*>(out) + row * w.k + region.corner.k;
    for (int k = 0; k < depth; ++k) weights[k] = panel[k][i / kLanes][i % kLanes] * scale;
  }
}

void dequantize_block(const Dequantize& dequantize, const Block& block) {
  const Weights& w = dequantize.weights;
  const int end_channel = block.first_channel + block.channels;
  visit_levels(w, block.matrix, [&](const auto& unpacker) {
    alignas(64) Panel panel;
    for (int begin = 0; begin < w.k; begin += kDepth) {
      for (int first = block.first_channel; first < end_channel; first += kPanelChannels) {
        const Region region = region_at(w, block, {first, begin}, kPanelChannels);
        decode_panel(unpacker, region, panel);
        write_panel(panel, region, min(kPanelChannels, end_channel - first), dequantize.out);
      }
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
