#include "tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/checks.h"
#include "binding.h"

namespace turnout::python {

/// `DLManagedTensorVersioned`.
struct ManagedTensor {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*release)(ManagedTensor* self);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

namespace {

/// `DLPackExchangeAPI`, as DLPack 1.3 defines it.
struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* previous_api;
  int (*allocate)(nb::dlpack::dltensor* prototype, ManagedTensor** out, void* context, SetError set_error);
  std::array<void (*)(), 2> owning_conversions;
  int (*borrow)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t ordinal, void** out);
};

/// What `use_tensors` was given, once, as the package loaded. Its references are never released.
struct Framework {
  const ExchangeApi* api = nullptr;
  std::int32_t gpu_type = 0;
  nb::handle tensor_type;
  nb::handle refuse;
  nb::handle copy;
  nb::handle empty_like;
  nb::handle empty_bytes;
  /// The names of methods.
  nb::handle untyped_storage;
  nb::handle storage_offset;
} framework;

void use_tensors(nb::type_object tensor_type, bool is_rocm, nb::callable refuse, nb::callable copy,
                 nb::callable empty_like, nb::callable empty_bytes) {
  const auto* api = static_cast<const ExchangeApi*>(
      nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__")).data("dlpack_exchange_api"));
  if (api->major_version != 1 || api->borrow == nullptr) {
    throw nb::import_error("Turnout needs tensors that offer version 1 of DLPack's C exchange API.");
  }
  framework = {api,
               is_rocm ? nb::device::rocm::value : nb::device::cuda::value,
               tensor_type.release(),
               refuse.release(),
               copy.release(),
               empty_like.release(),
               empty_bytes.release(),
               PyUnicode_InternFromString("untyped_storage"),
               PyUnicode_InternFromString("storage_offset")};
}

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void* first_element(const nb::dlpack::dltensor& tensor) {
  return pointer(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset);
}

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

std::optional<TensorView> read(nb::handle object) {
  if (!nb::isinstance(object, framework.tensor_type)) return std::nullopt;
  nb::dlpack::dltensor tensor;
  if (framework.api->borrow(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  const std::optional<Device> device = device_of(tensor.device);
  if (!dtype || !device || tensor.ndim > TensorView::max_rank) return std::nullopt;
  TensorView view{first_element(tensor), *dtype, *device, tensor.ndim};
  std::copy_n(tensor.shape, view.rank, view.shape.begin());
  std::copy_n(tensor.strides, view.rank, view.strides.begin());
  return view;
}

nb::object storage_of(nb::handle tensor) { return tensor.attr(framework.untyped_storage)(); }
std::int64_t bytes_of(nb::handle storage) { return static_cast<std::int64_t>(nb::len(storage)); }

/// A storage can be freed or shrunk while its tensors keep their shapes.
bool fits_storage(nb::handle tensor, View view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return true;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  last += nb::cast<std::int64_t>(tensor.attr(framework.storage_offset)());
  return (last + 1) * size_of(view.dtype) <= bytes_of(storage_of(tensor));
}

/// Some tensors, and where each of them lay when a handle was made of their views.
class Borrowed {
 public:
  explicit Borrowed(const nb::tuple& tensors) {
    for (const nb::handle tensor : tensors) {
      const nb::object storage = storage_of(tensor);
      held_.push_back({{nb::borrow(tensor), view_of("a tensor", tensor)}, storage, bytes_of(storage)});
    }
  }

  [[nodiscard]] bool moved() const { return std::ranges::any_of(held_, &Held::moved); }

 private:
  struct Held : Tensor {
    nb::object storage;
    /// A smaller storage may come to lie at the same address.
    std::int64_t storage_bytes;

    [[nodiscard]] bool moved() const {
      const std::optional<TensorView> now = read(object);
      return !now || now->data != view.data || now->dtype != view.dtype || now->shape != view.shape ||
             now->strides != view.strides || bytes_of(storage) != storage_bytes;
    }
  };

  std::vector<Held> held_;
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

Tensor made_by(nb::handle make, const char* name, nb::handle tensor) {
  nb::object made = make(tensor);
  // A new tensor fits its storage, and to ask would make an object for that.
  const std::optional<TensorView> known = read(made);
  const TensorView view = known ? *known : view_of(name, made);
  return {std::move(made), view};
}

template <bool (*fits)(View)>
Tensor fitted(const char* name, nb::handle tensor) {
  const TensorView view = view_of(name, tensor);
  return fits(view) ? Tensor{nb::borrow(tensor), view} : made_by(framework.copy, name, tensor);
}

/// A view keeps no tensor alive, so a copy is left in `copies`.
template <bool (*fits)(View)>
TensorView fitted_view(const char* name, nb::handle tensor, nb::list copies) {
  const Tensor result = fitted<fits>(name, tensor);
  if (!result.object.is(tensor)) copies.append(result.object);
  return result.view;
}

}  // namespace

TensorView view_of(const char* name, nb::handle tensor) {
  if (const std::optional<TensorView> view = read(tensor); view && fits_storage(tensor, *view)) return *view;
  framework.refuse(name, tensor);
  throw nb::type_error(name);  // not reached
}

Tensor with_aligned_rows(const char* name, nb::handle tensor) {
  return fitted<has_aligned_rows>(name, tensor);
}

Tensor empty_like(const char* name, nb::handle tensor) { return made_by(framework.empty_like, name, tensor); }

Stream current_stream(Device device) {
  Stream stream = nullptr;
  if (!device.is_cpu() && framework.api->current_stream(framework.gpu_type, device.ordinal, &stream) != 0) {
    nb::raise_python_error();
  }
  return stream;
}

Workspace::Workspace(nb::handle given, Device device)
    : is_given_(!given.is_none()),
      view_(is_given_ ? view_of("workspace", given) : TensorView{.device = device}) {}

Workspace::~Workspace() {
  if (allocated_ != nullptr) allocated_->release(allocated_);
}

TensorView Workspace::of_size(std::size_t bytes) {
  if (is_given_ || bytes == 0) return view_;
  const Device device = view_.device;
  auto size = static_cast<std::int64_t>(bytes);
  nb::dlpack::dltensor prototype{.device = device.is_cpu()
                                               ? nb::dlpack::device{nb::device::cpu::value, 0}
                                               : nb::dlpack::device{framework.gpu_type, device.ordinal},
                                 .ndim = 1,
                                 .dtype = nb::dtype<std::uint8_t>(),
                                 .shape = &size};
  if (framework.api->allocate(&prototype, &allocated_, nullptr, [](void*, const char*, const char*) {}) ==
      0) {
    return TensorView::contiguous(first_element(allocated_->tensor), DType::uint8, {size}, device);
  }
  // DLPack reports a failure as text. Asked again, Python raises the exception that callers catch.
  const nb::gil_scoped_acquire acquired;
  PyErr_Clear();
  allocated_in_python_ = framework.empty_bytes(size, device.ordinal);
  return view_of("workspace", allocated_in_python_);
}

void bind_tensors(nb::module_& module) {
  nb::class_<TensorView>(module, "View").def_static("described", &described);
  nb::class_<Borrowed>(module, "Borrowed").def(nb::init<const nb::tuple&>()).def("moved", &Borrowed::moved);
  module.def("check_apart",
             [](const char* function, const char* name, View view, const char* other_name, View other) {
               check_apart(function, {{name, view}}, {{other_name, other}});
             });
  module.def("use_tensors", &use_tensors);
  module.def("view", &view_of, nb::arg(), nb::arg().none());
  module.def("dense_view", &fitted_view<has_dense_rows>, nb::arg(), nb::arg().none(), nb::arg());
  module.def("aligned_view", &fitted_view<has_aligned_rows>, nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace turnout::python
