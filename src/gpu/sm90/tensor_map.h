#pragma once

#include <cuda.h>

#include <array>

#include "common/base.h"

namespace turnout::gpu::sm90 {

/// Describes a 4-D tensor of bytes, innermost size first, to the tensor copy engine. A box is `box_rows` rows
/// of `box_bytes` (64 or 128), and lands under the swizzle of that width.
CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& sizes,
                                const std::array<int64_t, 3>& strides, int box_bytes, int box_rows);

}  // namespace turnout::gpu::sm90
