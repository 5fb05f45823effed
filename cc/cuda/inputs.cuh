// Reads activations of any type and alignment, eight at a time.
#pragma once

#include "cuda/numeric.cuh"

namespace jaxq::cuda {

// Rows of `k` elements. Reads past a row's end give zeros, so one token cannot spoil another.
class Inputs {
 public:
  // Eight elements in flight.
  struct Raw {
    uint32_t words[8];
  };

  __device__ Inputs(const void* x, DType dtype, int k)
      : x_(static_cast<const char*>(x)),
        dtype_(dtype),
        k_(k),
        aligned_(k % 8 == 0 && reinterpret_cast<uintptr_t>(x) % 16 == 0) {}

  // Whether runs of eight elements can be read as vectors.
  __device__ bool aligned() const { return aligned_; }

  __device__ const char* address(int64_t row, int k) const {
    return x_ + (row * k_ + k) * size_of(dtype_);
  }

  // `k` is a multiple of 8.
  __device__ Raw fetch(int64_t row, int k) const {
    Raw raw{};
    const char* first = address(row, k);
    if (!aligned_) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (k + i < k_) raw.words[i] = load_bits(first, dtype_, i);
      }
    } else if (k < k_) {
      auto* vectors = reinterpret_cast<uint4*>(raw.words);
      vectors[0] = *reinterpret_cast<const uint4*>(first);
      if (dtype_ == DType::kF32) vectors[1] = *reinterpret_cast<const uint4*>(first + 16);
    }
    return raw;
  }

  __device__ void unpack(float (&values)[8], const Raw& raw) const {
    if (!aligned_ || dtype_ == DType::kF32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = to_float(raw.words[i], dtype_);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = to_float(raw.words[i / 2] >> 16 * (i % 2), dtype_);
    }
  }

 private:
  const char* x_;
  DType dtype_;
  int k_;
  bool aligned_;
};

}  // namespace jaxq::cuda
