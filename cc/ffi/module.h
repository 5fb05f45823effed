// What the Python modules of all back ends export.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxq {

using NamedHandler = std::pair<const char*, XLA_FFI_Handler*>;

inline void export_handlers(nanobind::module_& module, std::vector<NamedHandler> handlers) {
  module.attr("FFI_VERSION") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", [handlers = std::move(handlers)] {
    nanobind::dict capsules;
    for (const auto& [name, handler] : handlers) {
      capsules[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
}

}  // namespace jaxq
