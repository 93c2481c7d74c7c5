// What the parts of turnout._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cstdint>
#include <optional>

#include "turnout/tensor.h"

namespace turnout::python {

namespace nb = nanobind;

using View = const TensorView&;
using OptionalView = const std::optional<TensorView>&;

inline void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// CPU work lets other Python threads run. A GPU launch is over sooner than the GIL could be won back.
template <class Work>
void run_on(Device device, const Work& work) {
  std::optional<nb::gil_scoped_release> released;
  if (device.is_cpu()) released.emplace();
  work();
}

template <class Table>
nb::list names_in(const Table& table) {
  nb::list names;
  for (const auto& kernel : table) names.append(kernel.name);
  return names;
}

void bind_views(nb::module_& module);
void bind_attention(nb::module_& module);

}  // namespace turnout::python
