#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>

#include "base/base.h"

namespace turnout::gpu {

/// Whether `swizzled_tensor_map` takes these strides.
inline bool can_map(const std::array<int64_t, 3>& strides) {
  return std::ranges::min(strides) > 0 && std::ranges::max(strides) < int64_t{1} << 40;
}

/// Describes a 4-D tensor of bytes, innermost size first, to TMA. A box's first size is 64
/// or 128, and it arrives in shared memory under the swizzle of that width.
CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& sizes,
                                const std::array<int64_t, 3>& strides, const std::array<int, 3>& box);

/// Of a `plain_tensor_map`: what its first coordinate counts in.
inline constexpr int plain_element_bytes = 8;

/// The same with no swizzle. A box's first size is then any multiple of 16 bytes, up to 2048.
CUtensorMap plain_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                             const std::array<int64_t, 3>& strides, std::array<int, 3> box);

}  // namespace turnout::gpu
