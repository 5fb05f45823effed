// Reads the buffers and attributes of a call. Whatever does not fit throws std::invalid_argument.
#pragma once

#include <stdexcept>
#include <string>

#include "ffi/shape.h"
#include "ffi/validate.h"

namespace jaxq {

// Leaves room for kernels to round K and N up in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline Shape shape_of(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

inline Shape append(Shape shape, std::initializer_list<int64_t> axes) {
  shape.append(axes.begin(), axes.end());
  return shape;
}

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline void require_shape(const ffi::AnyBuffer& buffer, const char* name, const Shape& shape) {
  if (shape_of(buffer) == shape) return;
  throw std::invalid_argument(std::string(name) + " has shape " + to_string(shape_of(buffer)) +
                              ", expected " + to_string(shape));
}

template <class T>
const T* data_of(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType dtype,
                 const Shape& shape) {
  if (buffer.element_type() != dtype) {
    throw std::invalid_argument(std::string(name) + " has the wrong dtype");
  }
  require_shape(buffer, name, shape);
  return static_cast<const T*>(buffer.untyped_data());
}

inline DType float_dtype(const ffi::AnyBuffer& buffer, const char* name) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F16:
      return DType::kF16;
    case ffi::F32:
      return DType::kF32;
    default:
      throw std::invalid_argument(std::string(name) + " must be bfloat16, float16 or float32");
  }
}

inline ffi::AnyBuffer operand(const Call& call, size_t index) {
  auto buffer = call.operands.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "the call has too few operands");
  return *buffer;
}

inline ffi::AnyBuffer result(const Call& call, size_t index = 0) {
  auto buffer = call.results.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "the call has no result, or too few");
  return **buffer;
}

template <class T>
T attribute(const Call& call, const char* name) {
  auto value = call.attributes.get<T>(name);
  if (!value.has_value()) throw std::invalid_argument(std::string(name) + " is missing");
  return *value;
}

// The attributes that describe a matrix.
struct SchemeNames {
  const char* format = "format";
  const char* group_size = "group_size";
};

// From the four operands that begin at `first`, and the attributes.
Weights parse_weights(const Call& call, int64_t k, size_t first = 0, const SchemeNames& names = {});

// From the attributes.
Activations parse_activations(const Call& call, FormatId format, const SchemeNames& names = {});

// An empty buffer stands for none.
void parse_bias(const ffi::AnyBuffer& bias, const Shape& shape, Matmul& matmul);

// No exception may cross into XLA.
template <class Parse>
auto guarded(Parse parse) -> ffi::ErrorOr<decltype(parse())> {
  try {
    return parse();
  } catch (const std::exception& error) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(std::string("jaxq: ") + error.what()));
  }
}

}  // namespace jaxq
