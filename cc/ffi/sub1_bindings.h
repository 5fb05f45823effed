// Exports sub1's encoder and dictionary, on NumPy arrays.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <utility>
#include <vector>

#include "cpu/sub1_codec.h"

namespace jaxq {

// The array takes over the vector's memory.
template <class T>
auto to_numpy(std::vector<T> values) {
  using Vector = std::vector<T>;
  auto held = std::make_unique<Vector>(std::move(values));
  nanobind::capsule owner(held.get(), [](void* p) noexcept { delete static_cast<Vector*>(p); });
  Vector& vector = *held.release();
  return nanobind::ndarray<nanobind::numpy, T, nanobind::ndim<1>>(vector.data(), {vector.size()},
                                                                  owner);
}

inline void export_sub1_codec(nanobind::module_& module) {
  namespace nb = nanobind;
  using Symbols = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  auto encode = [](const Symbols& symbols) {
    cpu::Sub1Stream stream;
    {
      nb::gil_scoped_release unlocked;
      stream = cpu::encode_sub1(symbols.data(), symbols.shape(0), symbols.shape(1));
    }
    return nb::make_tuple(to_numpy(std::move(stream.codes)), to_numpy(std::move(stream.offsets)));
  };
  // A conversion could wrap a wider integer around to a valid symbol.
  module.def("encode_sub1", encode, nb::arg("symbols").noconvert());
  module.def("sub1_dictionary", [] {
    std::vector<uint32_t> words;
    for (const sub1::Entry& entry : cpu::kSub1Dictionary) words.push_back(entry.bits);
    return to_numpy(std::move(words));
  });
}

}  // namespace jaxq
