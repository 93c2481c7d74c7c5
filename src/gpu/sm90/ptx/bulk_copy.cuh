// The copy engine's plain copies, which need no tensor map.
#pragma once

#include "gpu/sm90/ptx/barrier.cuh"

namespace turnout::gpu::sm90 {

/// Copies `bytes`, a multiple of 16, and counts them on `barrier`. A warp's lanes take turns.
__device__ inline void copy_bytes(uint32_t to, const void* from, int bytes, const Barrier& barrier,
                                  uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

}  // namespace turnout::gpu::sm90
