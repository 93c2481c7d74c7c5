#include "tensors.h"

#include <dlpack/dlpack.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <algorithm>

#include "binding.h"

namespace turnout::python {
namespace {

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3,
              "The exchange API is that of DLPack 1.3.");

struct KnownDType {
  const char* name;
  DType dtype;
  DLDataTypeCode code;
};

constexpr std::array<KnownDType, 10> known_dtypes{{{"bf16", DType::bf16, kDLBfloat},
                                                   {"fp16", DType::fp16, kDLFloat},
                                                   {"fp32", DType::fp32, kDLFloat},
                                                   {"fp64", DType::fp64, kDLFloat},
                                                   {"e4m3", DType::e4m3, kDLFloat8_e4m3fn},
                                                   {"e8m0", DType::e8m0, kDLFloat8_e8m0fnu},
                                                   {"uint8", DType::uint8, kDLUInt},
                                                   {"int32", DType::int32, kDLInt},
                                                   {"int64", DType::int64, kDLInt},
                                                   {"e4m3fnuz", DType::e4m3fnuz, kDLFloat8_e4m3fnuz}}};

/// What `use_tensors` was given, once, as the package loaded. Its references are never released.
struct Framework {
  const DLPackExchangeAPI* api = nullptr;
  DLDeviceType gpu_type = kDLCUDA;
  nb::handle tensor_type;
  nb::handle refuse;
  nb::handle copy;
  nb::handle empty;
  nb::handle empty_like;
  nb::handle empty_bytes;
  nb::handle mark_written;
  /// The names of methods.
  nb::handle untyped_storage;
  nb::handle storage_offset;
  /// By `DType`.
  std::array<nb::handle, known_dtypes.size()> dtypes{};
} framework;

using Callback = nb::typed<nb::callable, nb::ellipsis, nb::any>;
using Tensors = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

void use_tensors(nb::type_object tensor_type, bool is_rocm, const nb::typed<nb::dict, nb::any, DType>& dtypes,
                 Callback refuse, Callback copy, Callback empty, Callback empty_like, Callback empty_bytes,
                 Callback mark_written) {
  const auto* api = static_cast<const DLPackExchangeAPI*>(
      nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__")).data("dlpack_exchange_api"));
  if (api->header.version.major != DLPACK_MAJOR_VERSION || api->dltensor_from_py_object_no_sync == nullptr) {
    throw nb::import_error("Turnout needs tensors that offer version 1 of DLPack's C exchange API.");
  }
  framework = {api,
               is_rocm ? kDLROCM : kDLCUDA,
               tensor_type.release(),
               refuse.release(),
               copy.release(),
               empty.release(),
               empty_like.release(),
               empty_bytes.release(),
               mark_written.release(),
               PyUnicode_InternFromString("untyped_storage"),
               PyUnicode_InternFromString("storage_offset")};
  for (const auto [dtype, code] : dtypes) {
    framework.dtypes.at(static_cast<size_t>(nb::cast<DType>(code))) = dtype.inc_ref();
  }
}

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void* first_element(const DLTensor& tensor) {
  return pointer(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset);
}

std::optional<DType> dtype_of(DLDataType given) {
  for (const auto& [name, dtype, code] : known_dtypes) {
    if (given.code == code && given.bits == 8 * size_of(dtype) && given.lanes == 1) return dtype;
  }
  return std::nullopt;
}

std::optional<Device> device_of(DLDevice given) {
  if (given.device_type == kDLCPU) return Device::cpu();
  if (given.device_type == kDLCUDA || given.device_type == kDLROCM) return Device::gpu(given.device_id);
  return std::nullopt;
}

std::optional<TensorView> read(nb::handle object) {
  if (!nb::isinstance(object, framework.tensor_type)) return std::nullopt;
  DLTensor tensor;
  if (framework.api->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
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
bool fits_storage(nb::handle tensor, const TensorView& view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return true;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  last += nb::cast<std::int64_t>(tensor.attr(framework.storage_offset)());
  return (last + 1) * size_of(view.dtype) <= bytes_of(storage_of(tensor));
}

TensorView view_of(const char* name, nb::handle tensor) {
  if (const std::optional<TensorView> view = read(tensor); view && fits_storage(tensor, *view)) return *view;
  framework.refuse(name, tensor);
  throw nb::type_error(name);  // not reached
}

/// A new tensor fits its storage, and to ask would make a Python object for that storage.
TensorView view_of_new(const char* name, nb::handle tensor) {
  const std::optional<TensorView> view = read(tensor);
  return view ? *view : view_of(name, tensor);
}

/// PyTorch leaves an axis of one element any stride, and the calls ignore it.
bool has_layout(const TensorView& view, Layout layout) {
  constexpr int alignment = 16;
  if (layout == Layout::any) return true;
  const int last = view.rank - 1;
  if (view.rank > 0 && view.shape[last] != 1 && view.strides[last] != 1) return false;
  if (layout == Layout::contiguous_rows) return true;
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] * size_of(view.dtype) % alignment != 0) return false;
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % alignment == 0;
}

/// Some tensors, and where each of them lay when a handle was made of their views.
class Borrowed {
 public:
  explicit Borrowed(const Tensors& tensors) {
    for (const nb::handle tensor : tensors) {
      const nb::object storage = storage_of(tensor);
      held_.push_back({tensor_of("a tensor", tensor), storage, bytes_of(storage)});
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
      return !now || now->data != data || now->dtype != dtype || now->shape != shape ||
             now->strides != strides || bytes_of(storage) != storage_bytes;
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

const Registration registration([](nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<DType> dtypes(module, "DType");
  for (const auto& [name, dtype, code] : known_dtypes) dtypes.value(name, dtype);
  // A View is for the tensors that a Weight or Experts borrows. It keeps none of them alive.
  nb::class_<TensorView>(module, "View")
      .def_static("described", &described, "address"_a, "dtype"_a, "ordinal"_a, "shape"_a, "strides"_a);
  module.def("view", &view_of, "name"_a, "tensor"_a.none());
  nb::class_<Borrowed>(module, "Borrowed")
      .def(nb::init<const Tensors&>(), "tensors"_a)
      .def("moved", &Borrowed::moved);
  module.def("use_tensors", &use_tensors, "tensor_type"_a, "is_rocm"_a, "dtypes"_a, "refuse"_a, "copy"_a,
             "empty"_a, "empty_like"_a, "empty_bytes"_a, "mark_written"_a);
});

}  // namespace

Tensor tensor_of(const char* name, nb::handle given, Layout layout) {
  const TensorView view = view_of(name, given);
  if (has_layout(view, layout)) return {view, nb::borrow(given), {}};
  const nb::object copy = framework.copy(given);
  return {view_of_new(name, copy), nb::borrow(given), copy};
}

Launch::~Launch() {
  if (allocated_ != nullptr) allocated_->deleter(allocated_);
}

WorkspaceSource Launch::workspace(const std::optional<Tensor>& given) {
  return given ? always(writes(*given)) : [this](std::size_t bytes) { return allocate(bytes); };
}

Tensor Launch::empty(DType dtype, std::initializer_list<std::int64_t> shape) const {
  const nb::object made =
      framework.empty(input_.object, std::vector(shape), framework.dtypes.at(static_cast<size_t>(dtype)));
  return {view_of_new("out", made), made, {}};
}

Tensor Launch::empty_like_input() const {
  const nb::object made = framework.empty_like(input_.object);
  return {view_of_new("out", made), made, {}};
}

TensorView Launch::allocate(std::size_t bytes) {
  const Device device = input_.device;
  if (bytes == 0) return {.device = device};
  auto size = static_cast<std::int64_t>(bytes);
  const DLDevice where = device.is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{framework.gpu_type, device.ordinal};
  DLTensor prototype{nullptr, where, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  const auto ignore_error = [](void* /*context*/, const char* /*kind*/, const char* /*message*/) {};
  if (framework.api->managed_tensor_allocator(&prototype, &allocated_, nullptr, ignore_error) == 0) {
    return TensorView::contiguous(first_element(allocated_->dl_tensor), DType::uint8, {size}, device);
  }
  // DLPack reports a failure as text. Asked again, Python raises the exception that callers catch.
  const nb::gil_scoped_acquire acquired;
  PyErr_Clear();
  allocated_in_python_ = framework.empty_bytes(size, device.ordinal);
  return view_of("workspace", allocated_in_python_);
}

Stream Launch::current_stream() const {
  const Device device = input_.device;
  Stream stream = nullptr;
  if (!device.is_cpu() &&
      framework.api->current_work_stream(framework.gpu_type, device.ordinal, &stream) != 0) {
    nb::raise_python_error();
  }
  return stream;
}

void Launch::deliver() const {
  if (written_count_ == 0) return;
  nb::list tensors;
  for (const Tensor* tensor : std::span(written_).first(written_count_)) {
    if (tensor->copy) tensor->object.attr("copy_")(tensor->copy);
    tensors.append(tensor->object);
  }
  framework.mark_written(tensors);
}

}  // namespace turnout::python
