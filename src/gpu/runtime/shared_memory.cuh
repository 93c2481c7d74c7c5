#pragma once

#include "base/base.h"

namespace turnout::gpu {

/// The most that a block can have on any card. Hopper and the B200 have this much.
inline constexpr size_t max_block_shared_bytes = size_t{227} * 1024;

/// The launch's dynamic shared memory, aligned as swizzled tiles need.
template <class Storage>
__device__ inline Storage& tile_storage() {
  static_assert(sizeof(Storage) <= max_block_shared_bytes);
  extern __shared__ __align__(1024) uint8_t tile_bytes[];
  return *reinterpret_cast<Storage*>(tile_bytes);
}

}  // namespace turnout::gpu
