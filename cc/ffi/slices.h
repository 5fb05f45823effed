// Lets a CPU call read one layer of a stack in place. XLA would copy a slice that it was given.
#pragma once

#include <algorithm>
#include <vector>

#include "ffi/buffers.h"

namespace jaxq {

// A call with the attribute "stacked" has a last operand, an int32 index. Each operand whose bit is
// set in the attribute has one more leading axis, and stands for its slice at that index.
class SlicedOperands {
 public:
  explicit SlicedOperands(const Call& call) : given_(call.operands) {
    if (!call.attributes.contains("stacked")) return;
    const auto stacked = uint64_t(attribute<int64_t>(call, "stacked"));
    const size_t count = call.operands.size() - 1;
    const int64_t index = *data_of<int32_t>(operand(call, count), "the index", ffi::S32, {});
    require(count < 64, "the call has too many operands");
    buffers_.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      const ffi::AnyBuffer whole = operand(call, i);
      XLA_FFI_Buffer& buffer = buffers_.emplace_back(describe(whole));
      pointers_.push_back(&buffer);
      if (!(stacked >> i & 1)) continue;
      require(buffer.rank > 0 && buffer.dims[0] > 0, "a stacked operand has no layers");
      const int64_t layers = buffer.dims[0], layer = std::clamp<int64_t>(index, 0, layers - 1);
      buffer.data = static_cast<char*>(buffer.data) + whole.size_bytes() / layers * layer;
      ++buffer.dims, --buffer.rank;
    }
    types_.assign(count, XLA_FFI_ArgType_BUFFER);
    sliced_ = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(count), types_.data(), pointers_.data()};
  }

  // They are valid while this lives.
  ffi::RemainingArgs get() const { return sliced_.args ? ffi::RemainingArgs(&sliced_, 0) : given_; }

 private:
  static XLA_FFI_Buffer describe(const ffi::AnyBuffer& buffer) {
    const auto shape = buffer.dimensions();
    return {XLA_FFI_Buffer_STRUCT_SIZE,
            nullptr,
            XLA_FFI_DataType(buffer.element_type()),
            buffer.untyped_data(),
            int64_t(shape.size()),
            const_cast<int64_t*>(shape.begin())};
  }

  ffi::RemainingArgs given_;
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  std::vector<XLA_FFI_ArgType> types_;
  XLA_FFI_Args sliced_{};
};

}  // namespace jaxq
