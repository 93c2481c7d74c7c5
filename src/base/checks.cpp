#include "base/checks.h"

#include <algorithm>
#include <array>

namespace turnout {

const char* name_of(DType dtype) {
  constexpr std::array names{"bfloat16",       "float16", "float32", "float64", "float8_e4m3fn",
                             "float8_e8m0fnu", "uint8",   "int32",   "int64",   "float8_e4m3fnuz"};
  const auto index = static_cast<size_t>(dtype);
  return index < names.size() ? names[index] : "unknown";
}

const char* name_of(InputPrecision precision) {
  constexpr std::array names{"native", "fp8", "int8"};
  return names.at(static_cast<size_t>(precision));
}

std::string name_of(Device device) { return device.is_cpu() ? "cpu" : join("cuda:", device.ordinal); }

std::string list_of(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += join(text.empty() ? "" : ", ", size);
  return join('[', text, ']');
}

void check_range(const char* function, const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) fail(function, name, " is ", value, "; expected ", low, " to ", high, '.');
}

void check_input_precision(const char* function, InputPrecision precision, bool on_gpu) {
  if (on_gpu && precision == InputPrecision::int8) {
    fail(function, "input_precision is int8, which is for the CPU only; expected native or fp8 on a GPU.");
  }
}

TensorView workspace_of(const char* function, const TensorView& workspace, size_t needed, Device device,
                        const char* beside, const char* explain) {
  // Where no memory is needed, a default view will do.
  if (needed > 0 || workspace.data != nullptr) {
    Argument(function, "workspace", workspace)
        .dtype({DType::uint8})
        .shape({"bytes"})
        .on(device, beside)
        .vector_rows();
    if (static_cast<size_t>(workspace.shape[0]) < needed) {
      fail(function, "workspace has ", workspace.shape[0], " bytes; expected at least ", needed,
           ". Size it by ", explain, "(...).workspace_bytes, with the same options.");
    }
  }
  return TensorView::contiguous(workspace.data, DType::uint8, {static_cast<int64_t>(needed)}, device);
}

double* reference_output(const Anchor& anchor, const char* name, const TensorView& out,
                         std::initializer_list<Extent> shape) {
  Argument(anchor.function, anchor.name, anchor.view).on(Device::cpu(), "the reference");
  anchor.argument(name, out).dtype({DType::fp64}).shape(shape).contiguous();
  return static_cast<double*>(out.data);
}

Argument::Argument(const char* function, const char* name, const TensorView& view)
    : function_(function), name_(name), view_(view) {
  if (view.rank < 0 || view.rank > TensorView::max_rank) {
    fail(function, name, " has ", view.rank, " dimensions; expected at most ", TensorView::max_rank, '.');
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0 || view.strides[axis] < 0) {
      fail(function, name, " has shape ", shape_text(), " and strides ", strides_text(),
           "; expected neither to be negative.");
    }
  }
  if (view.data == nullptr && !empty()) {
    fail(function, name, " is a null pointer; expected memory for shape ", shape_text(), '.');
  }
  aligned(size_of(view.dtype));
}

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, view_.dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType& dtype : allowed) {
    if (!names.empty()) names += &dtype + 1 == allowed.end() ? " or " : ", ";
    names += name_of(dtype);
  }
  throw Error(Error::Kind::type,
              join(function_, ": ", name_, " has dtype ", name_of(view_.dtype), "; expected ", names, '.'));
}

const Argument& Argument::floating() const { return dtype({DType::bf16, DType::fp16, DType::fp32}); }

const Argument& Argument::shape(std::initializer_list<Extent> expected, const char* advice) const {
  const bool same_rank = view_.rank == static_cast<int>(expected.size());
  const auto fits = [](const Extent& extent, int64_t size) {
    return extent.name != nullptr || extent.size == size;
  };
  if (same_rank && std::equal(expected.begin(), expected.end(), view_.shape.begin(), fits)) return *this;
  std::string wanted;
  for (const Extent& extent : expected) {
    wanted += join(wanted.empty() ? "" : ", ", extent.name != nullptr ? extent.name : join(extent.size));
  }
  if (same_rank) fail(function_, name_, " has shape ", shape_text(), "; expected [", wanted, "].");
  fail(function_, name_, " has ", view_.rank, view_.rank == 1 ? " dimension " : " dimensions ", shape_text(),
       "; expected [", wanted, "].", *advice != '\0' ? " " : "", advice);
}

const Argument& Argument::on(Device device, const char* beside) const {
  if (view_.device != device) {
    fail(function_, name_, " is on ", name_of(view_.device), "; expected ", name_of(device),
         ", the device of ", beside, '.');
  }
  return *this;
}

const Argument& Argument::contiguous_rows() const {
  const int last = view_.rank - 1;
  if (!empty() && view_.shape[last] > 1 && view_.strides[last] != 1) {
    fail(function_, name_, " has strides ", strides_text(), "; expected a last stride of 1.");
  }
  return *this;
}

const Argument& Argument::contiguous() const {
  for (int axis = 0; axis < view_.rank - 1 && !empty(); ++axis) {
    if (byte_stride(axis) != view_.shape[axis + 1] * byte_stride(axis + 1)) {
      fail(function_, name_, " has strides ", strides_text(), "; expected it contiguous.");
    }
  }
  return contiguous_rows();
}

const Argument& Argument::aligned(int bytes) const {
  if (empty()) return *this;
  const auto offset = reinterpret_cast<uintptr_t>(view_.data) % bytes;
  if (offset != 0) {
    fail(function_, name_, " starts ", offset, " bytes past a multiple of ", bytes, "; expected it aligned.");
  }
  for (int axis = 0; axis < view_.rank - 1; ++axis) {
    if (view_.shape[axis] > 1 && bytes_between(view_, axis) % bytes != 0) {
      fail(function_, name_, " has strides ", strides_text(), "; expected rows a multiple of ", bytes,
           " bytes apart.");
    }
  }
  return *this;
}

const Argument& Argument::vector_rows() const { return contiguous_rows().aligned(vector_bytes); }

const Argument& Argument::writable() const {
  if (empty()) return *this;
  for (int axis = 0; axis < view_.rank; ++axis) {
    // An axis must step past everything that the axes with smaller strides reach.
    uint64_t reach = 0;
    for (int finer = 0; finer < view_.rank; ++finer) {
      if (finer != axis && view_.strides[finer] <= view_.strides[axis]) {
        reach += (view_.shape[finer] - 1) * bytes_between(view_, finer);
      }
    }
    if (view_.shape[axis] > 1 && bytes_between(view_, axis) <= reach) {
      fail(function_, name_, " has shape ", shape_text(), " and strides ", strides_text(),
           "; expected an output whose elements do not overlap.");
    }
  }
  return *this;
}

int64_t Argument::byte_stride(int axis) const {
  if (view_.shape[axis] > 1 && !empty()) return view_.strides[axis] * size_of(view_.dtype);
  if (axis == view_.rank - 1) return size_of(view_.dtype);
  return std::max<int64_t>(view_.shape[axis + 1], 1) * byte_stride(axis + 1);
}

Array2d Argument::array() const { return {view_.data, view_.dtype, view_.strides[0], view_.strides[1]}; }

ByteRows Argument::byte_rows() const {
  const int64_t bytes = size_of(view_.dtype);
  // The stride of a lone expert is arbitrary, and must not make it look misaligned.
  const int64_t expert_stride = view_.shape[0] > 1 ? view_.strides[0] : view_.shape[1] * view_.strides[1];
  return {static_cast<const uint8_t*>(view_.data), view_.dtype, expert_stride * bytes,
          view_.strides[1] * bytes};
}

std::string Argument::shape_text() const { return list_of(std::span(view_.shape).first(view_.rank)); }

std::string Argument::strides_text() const { return list_of(std::span(view_.strides).first(view_.rank)); }

}  // namespace turnout
