#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// Stores the eight values of a row from 8 * `item` on, or with `transposes` moves them between the order of
/// a row and that of `Partials::transposed`.
__device__ inline void store_item(void* row, int item, uint4 pairs, bool transposes) {
  if (!transposes) {
    static_cast<uint4*>(row)[item] = pairs;
    return;
  }
  uint32_t* to = static_cast<uint32_t*>(row) + item / 4 * 16 + item % 4;
  to[0] = pairs.x;
  to[4] = pairs.y;
  to[8] = pairs.z;
  to[12] = pairs.w;
}

}  // namespace turnout::gpu
