#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

#include "formats/codes.h"
#include "turnout/tensor.h"

namespace turnout::test {

/// A tensor that owns its memory. Every byte starts as 0xFF, which is NaN in each float dtype and -1 as an
/// id, and the last one borders a page that faults, so reading or writing past the end fails the test.
class Buffer {
 public:
  Buffer() = default;
  /// Contiguous, unless `strides` are given. Only `alignment` leaves any slack at the end.
  Buffer(DType dtype, const std::vector<int64_t>& shape, const std::vector<int64_t>& strides = {},
         int alignment = 1);

  /// A contiguous tensor of these values.
  static Buffer of(DType dtype, const std::vector<int64_t>& shape, const std::vector<double>& values);

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] int64_t size() const;

  /// Elements are numbered in row-major order, whatever the strides. uint8 and e8m0 are set by their bytes.
  void set(int64_t element, double value) const;
  [[nodiscard]] double get(int64_t element) const;
  [[nodiscard]] std::vector<double> values() const;
  [[nodiscard]] uint8_t* address(int64_t element) const;

  /// Shares the memory of `count` indices of the first axis.
  [[nodiscard]] Buffer rows(int64_t first, int64_t count) const;

 private:
  std::shared_ptr<void> mapping_;
  TensorView view_;
};

}  // namespace turnout::test
