#include "core/checks.h"

#include <algorithm>
#include <array>

namespace turnout {

const char* name_of(DType dtype) {
  constexpr std::array names{"bfloat16",       "float16", "float32", "float64", "float8_e4m3fn",
                             "float8_e8m0fnu", "uint8",   "int32",   "int64"};
  const auto index = static_cast<size_t>(dtype);
  return index < names.size() ? names[index] : "unknown";
}

const char* name_of(Format format) {
  constexpr std::array names{"dense", "mxfp4", "fp8", "nvfp4", "int4"};
  return names.at(static_cast<size_t>(format));
}

std::string name_of(Device device) { return device.is_cpu() ? "cpu" : join("cuda:", device.ordinal); }

std::string list_of(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += join(text.empty() ? "" : ", ", size);
  return join('[', text, ']');
}

void check_range(const char* function, const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    fail(function, name, " is ", value, "; expected ", least, " to ", most, '.');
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

const Argument& Argument::aligned(int bytes) const {
  if (empty()) return *this;
  const auto offset = reinterpret_cast<uintptr_t>(view_.data) % bytes;
  if (offset != 0) {
    fail(function_, name_, " starts ", offset, " bytes past a multiple of ", bytes, "; expected it aligned.");
  }
  if (view_.rank > 1 && view_.shape[0] > 1 && view_.strides[0] * size_of(view_.dtype) % bytes != 0) {
    fail(function_, name_, " has strides ", strides_text(), "; expected rows a multiple of ", bytes,
         " bytes apart.");
  }
  return *this;
}

const Argument& Argument::writable() const {
  const int inner = view_.strides[1] <= view_.strides[0] ? 1 : 0;
  const int outer = 1 - inner;
  const bool inner_repeats = view_.shape[inner] > 1 && view_.strides[inner] == 0;
  const bool outer_overlaps =
      view_.shape[outer] > 1 && view_.strides[outer] <= (view_.shape[inner] - 1) * view_.strides[inner];
  if (!empty() && (inner_repeats || outer_overlaps)) {
    fail(function_, name_, " has shape ", shape_text(), " and strides ", strides_text(),
         "; expected an output whose elements do not overlap.");
  }
  return *this;
}

bool Argument::empty() const {
  return std::any_of(view_.shape.begin(), view_.shape.begin() + view_.rank,
                     [](int64_t size) { return size == 0; });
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
