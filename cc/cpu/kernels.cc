// Runs a kernel over one block. Compiled once per instruction set, which JAXQ_ISA names.
#include "cpu/kernels.h"

#include "cpu/inputs.h"
#include "cpu/integer.h"
#include "cpu/panel.h"
#include "cpu/sparse.h"
#include "cpu/streaming.h"

namespace jaxq::cpu::JAXQ_ISA {
namespace {

// Calls visitor(Encoding<Decoder, kZeros>{}).
template <class Visitor>
void visit_encoding(const Weights& weights, Visitor&& visitor) {
  visit_decoder(weights.format, [&](auto tag) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (Decoder::kHasZeros) {
      if (weights.zeros) return visitor(Encoding<Decoder, true>{});
    }
    visitor(Encoding<Decoder, false>{});
  });
}

JAXQ_INLINE Floats load_sums(const float* sums) { return load<Floats>(sums); }

JAXQ_INLINE Floats load_sums(const double* sums) {
  Floats rounded;
  for (int lane = 0; lane < kLanes; ++lane) rounded[lane] = float(sums[lane]);
  return rounded;
}

// Scales sums[strip][token][strip_channels], adds the bias and stores the result.
template <class Sum>
void write_outputs(const Matmul& matmul, const Block& block, const Inputs& inputs,
                   int strip_channels, const Sum* sums) {
  const Weights& w = matmul.weights;
  for (int i = 0; i < block.channels; i += kLanes) {
    const int channel = block.first_channel + i, count = block.channels - i;
    const int64_t in_stack = block.matrix * w.n + channel;
    const Floats scale = load_up_to(w.channel_scales, DType::kF32, in_stack, count);
    const Floats bias = load_bias(matmul, in_stack, count);
    const Sum* column = sums + (i - i % strip_channels) * block.tokens + i % strip_channels;
    for (int token = 0; token < block.tokens; ++token) {
      const int64_t row = first_row(matmul, block) + token;
      const Floats sum = load_sums(column + token * strip_channels);
      const Floats y = sum * scale * inputs.token_scale(token) + bias;
      store_up_to(matmul.out, matmul.out_dtype, row * w.n + channel, count, y);
    }
  }
}

template <class Kernel>
void multiply_block(const Matmul& matmul, const Block& block, const Scratch& scratch) {
  const Weights& w = matmul.weights;
  const Inputs inputs(matmul, block);
  auto* x = static_cast<typename Kernel::Input*>(scratch.x);
  auto* sums = static_cast<typename Kernel::Sum*>(scratch.sums);

  const int channels = ceil_div(block.channels, Kernel::kChannels) * Kernel::kChannels;
  std::memset(sums, 0, sizeof *sums * block.tokens * channels);
  for (int begin = 0; begin < w.k; begin += kDepth) {
    inputs.gather(begin, x);
    for (int i = 0; i < channels; i += Kernel::kChannels) {
      const Region region =
          region_at(w, block, {block.first_channel + i, begin}, Kernel::kChannels);
      Kernel::accumulate(region, x, block.tokens, sums + i * block.tokens);
    }
  }
  write_outputs(matmul, block, inputs, Kernel::kChannels, sums);
}

template <template <class> class KernelFor>
void float_block(const Matmul& matmul, const Block& block, const Scratch& scratch) {
  visit_encoding(matmul.weights, [&](auto encoding) {
    multiply_block<KernelFor<decltype(encoding)>>(matmul, block, scratch);
  });
}

void integer_block(const Matmul& matmul, const Block& block, const Scratch& scratch) {
  visit_encoding(matmul.weights, [&](auto encoding) {
    if constexpr (kHasIntegerCodes<typename decltype(encoding)::Decoder>) {
      multiply_block<IntegerKernel<decltype(encoding)>>(matmul, block, scratch);
    }
  });
}

void dequantize_block(const Dequantize& dequantize, const Block& block) {
  const Weights& w = dequantize.weights;
  const int end_channel = block.first_channel + block.channels;
  alignas(64) Panel panel;
  for (int begin = 0; begin < w.k; begin += kDepth) {
    for (int first = block.first_channel; first < end_channel; first += kPanelChannels) {
      const Region region = region_at(w, block, {first, begin}, kPanelChannels);
      const int depth = region.depth();
      visit_encoding(w, [&](auto encoding) { decode_panel<decltype(encoding)>(region, panel); });
      for (int i = 0; i < min(kPanelChannels, end_channel - first); ++i) {
        const int64_t row = block.matrix * w.n + first + i;
        const float scale = w.channel_scales[row];
        float* out = static_cast<float*>(dequantize.out) + row * w.k + begin;
        for (int k = 0; k < depth; ++k) out[k] = panel[k][i / kLanes][i % kLanes] * scale;
      }
    }
  }
}

}  // namespace

const Kernels kKernels = {{float_block<StreamingKernel>, sizeof(float)},
                          {float_block<PanelKernel>, sizeof(float)},
                          {integer_block, sizeof(double)},
                          {sparse_block, sizeof(float)},
                          dequantize_block};

}  // namespace jaxq::cpu::JAXQ_ISA
