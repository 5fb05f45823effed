// The kernels of attention over a cache, which work in float32. Compiled once per width of vectors.
#include "cpu/attention/kernels.h"

#include "cpu/attention/narrow.h"
#include "cpu/attention/wide.h"

namespace jaxq::cpu::JAXQ_ISA {

void install_attention(Kernels& kernels) {
  static constexpr AttentionKernels kOwn = {append_tokens, NarrowAttention::attend_to_part,
                                            NarrowAttention::merge, WideAttention::attend_tile,
                                            max(sizeof(NarrowAttention), sizeof(WideAttention))};
  kernels.attention = &kOwn;
}

}  // namespace jaxq::cpu::JAXQ_ISA
