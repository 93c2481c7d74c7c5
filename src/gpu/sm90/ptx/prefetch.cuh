#pragma once

#include <cuda.h>

#include "common/base.h"

namespace turnout::gpu::sm90 {

/// Brings to L2 what `copy_box` would copy.
__device__ inline void prefetch_box(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w));
}

}  // namespace turnout::gpu::sm90
