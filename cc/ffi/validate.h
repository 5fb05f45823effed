// Turns the buffers of an FFI call into a checked problem. Every back end's handlers use it.
#pragma once

#include <string_view>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq {

namespace ffi = xla::ffi;

// Every handler's operands start with codes, channel scales, group scales and zeros, and its
// attributes give the format and group size. An empty buffer stands for an absent operand.
// A format with a table of levels has that in place of zeros. For sub1 the four are codes, high
// levels, low levels and starts.
struct Call {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  bool on_gpu = true;  // Whose kernels take less than the CPU's.
};

// After the weights come x, the bias and x_scale. The attribute "activations" names the type that
// a float x is quantized to, or is "float".
ffi::ErrorOr<Matmul> parse_matmul(const Call& call);

// After the weights come x, the group sizes and the bias, and "activations" is as above. Both of
// those may be missing, as in the programs that release 0.1.0 exported.
ffi::ErrorOr<Matmul> parse_ragged_dot(const Call& call);

// After the weights comes an operand that only orders the call, and is not read.
ffi::ErrorOr<Dequantize> parse_dequantize(const Call& call);

// The binding that all handlers share. `Context` is the back end's stream or thread pool.
template <class Context>
auto bind_call() {
  return ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace jaxq
