// The matmul kernels that multiply codes as they are. Compiled once per instruction set.
#include "cpu/kernels.h"

#include "cpu/dot/lone.h"

#if defined(JAXQ_ISA_amx)
#include "cpu/dot/amx.h"
#else
#include "cpu/dot/vectors.h"
#endif

namespace jaxq::cpu::JAXQ_ISA {
namespace {

// Returns the unit of the sums.
template <class Kernel, class Sum>
float sum_block(const Operands& operands, const Tokens& tokens, Sum* sums, size_t count) {
  std::memset(sums, 0, sizeof(Sum) * count);
  const Kernel kernel(operands.weights);
  float unit = 1;
  visit_quads(operands, [&](const auto& unpacker) {
    unit = unpacker.unit();
    if constexpr (Kernel::kTokenStep == 1 && Kernel::Panel::kIsInteger) {
      using Lone = LoneToken<typename Kernel::Instruction, std::decay_t<decltype(unpacker)>>;
      if (tokens.count == 1) return Lone::accumulate(unpacker, operands, tokens, sums);
    }
    for (int k = 0; k < operands.weights.k; k += kDepth) {
      const auto* x = tokens.rows_at<typename Kernel::Row>(k);
      for_each_region(operands, k, kDotChannels, [&](const Region& region) {
        kernel.accumulate(typename Kernel::Panel(unpacker, region), x, tokens.count,
                          sums + region.corner.channel * tokens.pitch);
      });
    }
  });
  return unit;
}

// Each float takes the place of a double that has been read already.
void round_in_place(void* sums, size_t count) {
  for (size_t first = 0; first < count; first += kLanes) {
    double exact[kLanes];
    float rounded[kLanes];
    std::memcpy(exact, static_cast<double*>(sums) + first, sizeof exact);
    JAXQ_KEEP_LOOP
    for (int i = 0; i < kLanes; ++i) rounded[i] = float(exact[i]);
    std::memcpy(static_cast<float*>(sums) + first, rounded, sizeof rounded);
  }
}

template <class Kernel>
Sums multiply_block(const Operands& operands, const Tokens& tokens, const Scratch& scratch) {
  const size_t count =
      ceil_div(operands.block.channels, kDotChannels) * kDotChannels * tokens.pitch;
  auto* sums = static_cast<float*>(scratch.sums);
  if constexpr (Kernel::Panel::kIsInteger) {
    if (!operands.weights.group_scales) {
      const float unit =
          sum_block<Kernel>(operands, tokens, static_cast<double*>(scratch.sums), count);
      round_in_place(scratch.sums, count);
      return {sums, kDotChannels, unit};
    }
  }
  return {sums, kDotChannels, sum_block<Kernel>(operands, tokens, sums, count)};
}

template <class Kernel>
constexpr MatmulKernel kEntry{Kernel::Instruction::kName,
                              prepare_token<typename Kernel::Row>,
                              multiply_block<Kernel>,
                              sizeof(typename Kernel::Row),
                              Kernel::Panel::kIsInteger ? sizeof(double) : sizeof(float),
                              Kernel::kTokenStep};

}  // namespace

// Each instruction set adds only what it does better than those below it.
void install_dots(Kernels& kernels) {
#if defined(JAXQ_ISA_amx)
  kernels.amx_bytes = kEntry<AmxKernel<ByteTiles>>;
  kernels.amx_bfloat16 = kEntry<AmxKernel<Bfloat16Tiles>>;
#elif defined(JAXQ_ISA_avx512_bf16)
  kernels.bfloat16 = kEntry<VectorKernel<Bfloat16Dot>>;
#elif defined(JAXQ_ISA_i8mm)
  kernels.bytes = kEntry<VectorKernel<MatrixDot>>;
#else
#if !defined(JAXQ_ISA_baseline)
  kernels.bytes = kEntry<VectorKernel<ByteDot>>;
  kernels.bytes_saturate = ByteDot::kSumsInShorts;
#endif
#if !defined(JAXQ_ISA_dotprod)
  kernels.shorts = kEntry<VectorKernel<ShortDot>>;
#endif
#endif
}

}  // namespace jaxq::cpu::JAXQ_ISA
