#pragma once

#include <functional>

#include "layer.h"

namespace turnout::test {

inline void expect_error(const std::function<void()>& call, const std::string& start,
                         Error::Kind kind = Error::Kind::value) {
  try {
    call();
    ADD_FAILURE() << "no error; expected: " << start;
  } catch (const Error& error) {
    EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
    EXPECT_EQ(error.kind(), kind) << error.what();
  }
}

/// For calls that fail before they read anything.
inline TensorView view(DType dtype, std::initializer_list<int64_t> shape) {
  alignas(16) static const std::array<uint8_t, 16> nothing{};
  return TensorView::contiguous(nothing.data(), dtype, shape);
}

}  // namespace turnout::test
