// The integer types, helpers and limits that host and device code share.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TURNOUT_HOST_DEVICE __host__ __device__
#else
#define TURNOUT_HOST_DEVICE
#endif

namespace turnout {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class T, class U>
TURNOUT_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
TURNOUT_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

inline constexpr int max_experts = 1024;
inline constexpr int max_top_k = 32;
inline constexpr int max_channels = 1 << 17;
/// Slots (tokens x top_k) are counted in 32 bits; addresses are 64-bit.
inline constexpr int64_t max_slots = int64_t{1} << 28;

/// The most bytes from the first row of x to its last.
inline constexpr int64_t max_x_bytes = (int64_t{1} << 36) - 1;

}  // namespace turnout
