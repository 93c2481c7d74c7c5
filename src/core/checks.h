// Argument checks, and the words their errors are made of.
#pragma once

#include <initializer_list>
#include <span>
#include <sstream>
#include <string>

#include "common/weight_data.h"
#include "turnout/error.h"
#include "turnout/tensor.h"

namespace turnout {

const char* name_of(DType dtype);
const char* name_of(Format format);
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
  const Argument& on(Device device, const char* beside) const;
  const Argument& contiguous_rows() const;
  /// The first element, and each row.
  const Argument& aligned(int bytes) const;
  /// No two rows or columns of a 2-D output share memory.
  const Argument& writable() const;

  [[nodiscard]] bool empty() const;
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

void check_range(const char* function, const char* name, int64_t value, int64_t least, int64_t most);

}  // namespace turnout
