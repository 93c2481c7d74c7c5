#pragma once

#include <algorithm>

#include "base/base.h"

namespace turnout::gpu {

/// Divides a value below 2^31 by multiplying.
class FastDivmod {
 public:
  FastDivmod() = default;
  explicit FastDivmod(int divisor) : divisor_(std::max(divisor, 1)) {
    while ((int64_t{1} << shift_) < divisor_) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), divisor_));
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int value() const { return divisor_; }
  [[nodiscard]] TURNOUT_HOST_DEVICE int divide(int dividend) const {
    const uint32_t doubled = 2 * static_cast<uint32_t>(dividend);
    return static_cast<int>(static_cast<uint32_t>(uint64_t{doubled} * multiplier_ >> 32) >> shift_);
  }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 0;
};

}  // namespace turnout::gpu
