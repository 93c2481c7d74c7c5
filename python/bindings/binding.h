// What the parts of turnout._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>

#include "tensors.h"
#include "turnout/tensor.h"

namespace turnout::python {

using View = const TensorView&;
using OptionalView = const std::optional<TensorView>&;

/// Calls `work` with the current stream. CPU work lets other Python threads run; a GPU launch is over sooner
/// than the GIL could be won back.
template <class Work>
void run_on(Device device, const Work& work) {
  Stream stream = current_stream(device);
  std::optional<nb::gil_scoped_release> released;
  if (device.is_cpu()) released.emplace();
  work(stream);
}

template <class Table>
nb::list names_in(const Table& table) {
  nb::list names;
  for (const auto& kernel : table) names.append(kernel.name);
  return names;
}

void bind_tensors(nb::module_& module);
void bind_attention(nb::module_& module);

}  // namespace turnout::python
