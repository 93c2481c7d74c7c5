// Reads floats whose type is known only at run time.
#pragma once

#include "gpu/dequant/pairs.cuh"

namespace turnout::gpu {

/// `load` gives raw bits and `value` converts them, so that a load can be issued long before it is needed.
class FloatReader {
 public:
  FloatReader() = default;
  /// bf16, fp16, fp32, or one byte of E8M0.
  explicit FloatReader(DType dtype) : bytes_(size_of(dtype)), is_fp16_(dtype == DType::fp16) {
    if (bytes_ < 4) multiplier_ = bytes_ == 2 ? 1U << 16 : 1U << 23;
  }

  [[nodiscard]] __device__ int bytes() const { return bytes_; }

  /// `address(i)` says where the i-th lies. All share one branch, so none waits for another.
  template <int Count, class Address>
  __device__ __forceinline__ void load(uint32_t (&bits)[Count], Address address) const {
    const uint8_t* addresses[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) addresses[i] = address(i);
    const auto load_as = [&]<class T>(T) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) bits[i] = __ldg(reinterpret_cast<const T*>(addresses[i]));
    };
    if (bytes_ == 2) return load_as(uint16_t{});
    if (bytes_ == 4) return load_as(uint32_t{});
    load_as(uint8_t{});
  }

  [[nodiscard]] __device__ uint32_t load(const uint8_t* address) const {
    uint32_t bits[1];
    load(bits, [&](int) TURNOUT_INLINE { return address; });
    return bits[0];
  }

  /// Of any type but E8M0.
  [[nodiscard]] __device__ float value(uint32_t bits) const {
    return is_fp16_ ? Pair<DType::fp16>::unpack(bits).x : float_from_bits(bits * multiplier_);
  }

  [[nodiscard]] __device__ float scale(uint32_t bits) const {
    // E8M0's 0 and 255 would read as 0 and infinity. They mean 2^-127 and NaN: bit 22 makes either.
    const bool is_end = bytes_ == 1 && bits - 1 >= 254;
    return float_from_bits(bits_of(value(bits)) | (is_end ? 1U << 22 : 0U));
  }

 private:
  int bytes_ = 0;
  bool is_fp16_ = false;
  uint32_t multiplier_ = 1;
};

}  // namespace turnout::gpu
