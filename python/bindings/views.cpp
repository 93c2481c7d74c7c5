// Tensors as TensorViews, through DLPack's C exchange API: no attribute is looked up, and nothing is
// exported.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "binding.h"

namespace turnout::python {
namespace {

/// The start of `DLPackExchangeAPI`, as DLPack 1.3 defines it.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* previous_api;
  std::array<void (*)(), 3> owning_conversions;
  int (*borrow)(void* object, nb::dlpack::dltensor* out);
};

std::optional<DType> dtype_of(nb::dlpack::dtype given) {
  using Code = nb::dlpack::dtype_code;
  constexpr std::array<std::pair<Code, DType>, 9> known{{{Code::Bfloat, DType::bf16},
                                                         {Code::Float, DType::fp16},
                                                         {Code::Float, DType::fp32},
                                                         {Code::Float, DType::fp64},
                                                         {Code::Float8_E4M3FN, DType::e4m3},
                                                         {Code::Float8_E8M0FNU, DType::e8m0},
                                                         {Code::UInt, DType::uint8},
                                                         {Code::Int, DType::int32},
                                                         {Code::Int, DType::int64}}};
  for (const auto& [code, dtype] : known) {
    if (static_cast<Code>(given.code) == code && given.bits == 8 * size_of(dtype) && given.lanes == 1) {
      return dtype;
    }
  }
  return std::nullopt;
}

std::optional<Device> device_of(nb::dlpack::device given) {
  if (given.device_type == nb::device::cpu::value) return Device::cpu();
  if (given.device_type == nb::device::cuda::value || given.device_type == nb::device::rocm::value) {
    return Device::gpu(given.device_id);
  }
  return std::nullopt;
}

class Reader {
 public:
  explicit Reader(nb::type_object tensor_type)
      : type_(std::move(tensor_type)),
        api_(static_cast<const ExchangeApi*>(
            nb::cast<nb::capsule>(type_.attr("__dlpack_c_exchange_api__")).data("dlpack_exchange_api"))) {
    if (api_->major_version != 1 || api_->borrow == nullptr) {
      throw nb::import_error("Turnout needs tensors that offer version 1 of DLPack's C exchange API.");
    }
  }

  /// Empty for anything but a tensor that kernels can read. The caller finds out why.
  [[nodiscard]] std::optional<TensorView> read(nb::handle object) const {
    if (!nb::isinstance(object, type_)) return std::nullopt;
    nb::dlpack::dltensor tensor;
    if (api_->borrow(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    const std::optional<DType> dtype = dtype_of(tensor.dtype);
    const std::optional<Device> device = device_of(tensor.device);
    if (!dtype || !device || tensor.ndim > TensorView::max_rank) return std::nullopt;
    TensorView view{pointer(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset), *dtype,
                    *device, tensor.ndim};
    std::copy_n(tensor.shape, view.rank, view.shape.begin());
    std::copy_n(tensor.strides, view.rank, view.strides.begin());
    return view;
  }

 private:
  nb::type_object type_;
  const ExchangeApi* api_;
};

TensorView described(std::uintptr_t address, DType dtype, int ordinal, const std::vector<std::int64_t>& shape,
                     const std::vector<std::int64_t>& strides) {
  if (shape.size() > TensorView::max_rank || strides.size() != shape.size()) {
    throw nb::value_error("View: expected at most max_rank sizes, and a stride for each.");
  }
  TensorView view{pointer(address), dtype, {ordinal}, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::ranges::copy(strides, view.strides.begin());
  return view;
}

bool has_dense_rows(View view) { return view.rank == 0 || view.strides[view.rank - 1] == 1; }

bool has_aligned_rows(View view) {
  constexpr int alignment = 16;
  for (int axis = 0; axis + 1 < view.rank; ++axis) {
    if (view.strides[axis] * size_of(view.dtype) % alignment != 0) return false;
  }
  return has_dense_rows(view) && reinterpret_cast<std::uintptr_t>(view.data) % alignment == 0;
}

}  // namespace

void bind_views(nb::module_& module) {
  nb::class_<TensorView>(module, "View")
      .def_static("described", &described)
      .def_ro("dtype", &TensorView::dtype)
      .def_prop_ro("ordinal", [](View view) { return view.device.ordinal; })
      .def_prop_ro("has_dense_rows", &has_dense_rows)
      .def_prop_ro("has_aligned_rows", &has_aligned_rows);
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<nb::type_object>())
      .def("read", &Reader::read, nb::arg().none());
}

}  // namespace turnout::python
