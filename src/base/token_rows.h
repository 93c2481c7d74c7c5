#pragma once

#include "base/base.h"

namespace turnout {

/// Rows of bf16 or fp16, each contiguous and 16-byte aligned.
struct TokenRows {
  uint16_t* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* row(int64_t token) const { return data + token * stride; }
};

}  // namespace turnout
