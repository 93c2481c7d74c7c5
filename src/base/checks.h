// Argument checks, and the text of their errors.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "formats/weight_data.h"
#include "turnout/error.h"
#include "turnout/experts.h"
#include "turnout/tensor.h"

namespace turnout {

inline constexpr int vector_bytes = 16;

const char* name_of(DType dtype);
inline const char* name_of(Format format) { return traits_of(format).name; }
inline const char* name_of(const WeightData& weight) {
  if (weight.fp8_dtype() == DType::e4m3fnuz) return "fp8 (e4m3fnuz)";
  return traits_of(weight.format).code == Code::of_dtype ? name_of(weight.values.dtype)
                                                         : name_of(weight.format);
}
const char* name_of(InputPrecision precision);
std::string name_of(Device device);
std::string list_of(std::span<const int64_t> sizes);

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const char* function, const Parts&... parts) {
  throw Error(Error::Kind::value, join(function, ": ", parts...));
}

inline bool is_empty(const TensorView& view) {
  return std::any_of(view.shape.begin(), view.shape.begin() + view.rank,
                     [](int64_t size) { return size == 0; });
}

inline uint64_t bytes_between(const TensorView& view, int axis) {
  return static_cast<uint64_t>(view.strides[axis]) * size_of(view.dtype);
}

/// An expected size: a number, or a name that stands for any.
struct Extent {
  Extent(int64_t exact) : size(exact) {}  // NOLINT(google-explicit-constructor)
  Extent(const char* any) : name(any) {}  // NOLINT(google-explicit-constructor)

  int64_t size = -1;
  const char* name = nullptr;
};

/// One tensor argument of one function. Each check throws, or returns the argument for the next.
class Argument {
 public:
  Argument(const char* function, const char* name, const TensorView& view);

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  /// bf16, fp16 or fp32.
  const Argument& floating() const;
  /// `advice` is added when the number of dimensions is wrong.
  const Argument& shape(std::initializer_list<Extent> expected, const char* advice = "") const;
  /// `beside` names the argument that is on `device`.
  const Argument& on(Device device, const char* beside) const;
  const Argument& contiguous_rows() const;
  /// Row-major, with no gaps.
  const Argument& contiguous() const;
  /// The first element, and each row.
  const Argument& aligned(int bytes) const;
  /// Rows that kernels load in vectors: contiguous, and aligned to `vector_bytes`.
  const Argument& vector_rows() const;
  /// No two elements of an output share memory.
  const Argument& writable() const;

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] bool empty() const { return is_empty(view_); }
  /// In bytes. The stride of an axis with one index is arbitrary, so this gives that of a view with no gap.
  [[nodiscard]] int64_t byte_stride(int axis) const;
  /// A 2-D view as it is.
  [[nodiscard]] Array2d array() const;
  /// A view of three or more dimensions as rows of bytes.
  [[nodiscard]] ByteRows byte_rows() const;

 private:
  [[nodiscard]] std::string shape_text() const;
  [[nodiscard]] std::string strides_text() const;

  const char* function_;
  const char* name_;
  const TensorView& view_;
};

/// The tensor argument whose device and dtype the others must match.
struct Anchor {
  const char* function;
  const char* name;
  const TensorView& view;

  /// Checks that an argument is on the anchor's device.
  [[nodiscard]] Argument argument(const char* argument_name, const TensorView& tensor) const {
    return Argument(function, argument_name, tensor).on(view.device, name);
  }
};

/// Checks a contiguous fp64 output of the reference.
double* reference_output(const Anchor& anchor, const char* name, const TensorView& out,
                         std::initializer_list<Extent> shape);

void check_range(const char* function, const char* name, int64_t value, int64_t low, int64_t high);

void check_input_precision(const char* function, InputPrecision precision, bool on_gpu);

/// A tensor that a call reads or writes, or null for one that was not given.
struct NamedView {
  NamedView() = default;
  NamedView(const char* argument, const TensorView& tensor) : name(argument), view(&tensor) {}
  NamedView(const char* argument, const std::optional<TensorView>& tensor)
      : name(argument), view(tensor ? &*tensor : nullptr) {}

  const char* name = "";
  const TensorView* view = nullptr;
};

/// Each of `written` shares no memory with the others, nor with any of `read`. Views that are interleaved in
/// one buffer pass.
void check_apart(const char* function, std::initializer_list<NamedView> written,
                 std::span<const NamedView> read);
inline void check_apart(const char* function, std::initializer_list<NamedView> written,
                        std::initializer_list<NamedView> read) {
  check_apart(function, written, std::span(read.begin(), read.size()));
}

/// For an output that may be the input, element for element, but not overlap it in any other way.
void check_same_or_apart(const char* function, const NamedView& output, const NamedView& input);

/// Checks a workspace, and gives the `needed` bytes of it. `explain` names the function that sizes it.
TensorView workspace_of(const char* function, const TensorView& workspace, size_t needed, Device device,
                        const char* beside, const char* explain);

}  // namespace turnout
