// A TensorView crosses from Python as the tuple (address, dtype, device ordinal, shape, strides).
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "turnout/tensor.h"

namespace turnout::python {

inline void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline bool read_sizes(nanobind::handle source, std::array<std::int64_t, TensorView::max_rank>& sizes,
                       int& rank) {
  if (!nanobind::isinstance<nanobind::tuple>(source)) return false;
  const auto items = nanobind::borrow<nanobind::tuple>(source);
  if (items.size() > sizes.size()) return false;
  rank = static_cast<int>(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (!nanobind::try_cast(items[i], sizes[i])) return false;
  }
  return true;
}

inline bool read_view(nanobind::handle source, TensorView& view) {
  if (!nanobind::isinstance<nanobind::tuple>(source)) return false;
  const auto fields = nanobind::borrow<nanobind::tuple>(source);
  std::uintptr_t address = 0;
  int stride_count = 0;
  const bool complete =
      fields.size() == 5 && nanobind::try_cast(fields[0], address) &&
      nanobind::try_cast(fields[1], view.dtype) && nanobind::try_cast(fields[2], view.device.ordinal) &&
      read_sizes(fields[3], view.shape, view.rank) && read_sizes(fields[4], view.strides, stride_count);
  view.data = pointer(address);
  return complete && stride_count == view.rank;
}

}  // namespace turnout::python

template <>
struct nanobind::detail::type_caster<turnout::TensorView> {
  NB_TYPE_CASTER(turnout::TensorView, const_name("View"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return turnout::python::read_view(source, value);
  }
};
