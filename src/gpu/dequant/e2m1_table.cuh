// E2M1 codes as e4m3 times a power of two, by a table in two registers. Only NVIDIA's cards have this.
#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// The eight magnitudes, times 2^(6 - drop).
class E2m1Table {
 public:
  /// With a larger drop, the least would be subnormal.
  static constexpr uint32_t max_drop = 11;
  static constexpr uint32_t magnitude_bits = 0x77777777U;

  __device__ explicit E2m1Table(uint32_t drop)
      : small_(0x6C686000U - drop * 0x08080800U), large_(0x7C787470U - drop * 0x08080808U) {}

  /// Eight codes in order. `mask` is `magnitude_bits`, or 0 to get zeros whatever the drop.
  ///
  /// Permutes fill the ALU pipe, so the rest is multiplies: a dot product shifts, and a sign that was spread
  /// over its byte, times 128 / 255 modulo 2^32, is that byte's top bit.
  [[nodiscard]] __device__ uint2 convert(uint32_t word, uint32_t mask = magnitude_bits) const {
    constexpr uint32_t to_top_bit = 0x7F7F7F80U;
    const uint32_t magnitudes = word & mask;
    return {
        prmt(word << 4, word, 0xD9C8) * to_top_bit + prmt(small_, large_, magnitudes),
        prmt(word << 4, word, 0xFBEA) * to_top_bit + prmt(small_, large_, __dp2a_lo(magnitudes, 0x100U, 0U))};
  }

 private:
  uint32_t small_;
  uint32_t large_;
};

}  // namespace turnout::gpu
