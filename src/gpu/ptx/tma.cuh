// Copies from global to shared memory by the tensor memory accelerator (TMA), on sm_90 and later.
#pragma once

#include <cuda.h>

#include "gpu/ptx/mbarrier.cuh"

namespace turnout::gpu {

/// Copies `bytes`, a multiple of 16, and counts them on `barrier`. A warp's lanes issue these one by one.
__device__ inline void tma_load_bulk(uint32_t to, const void* from, int bytes, const Mbarrier& barrier,
                                     uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// Copies one box of a 4-D tensor, with zeros where it is out of bounds, and counts its bytes on `barrier`.
__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int4 at, const Mbarrier& barrier,
                                uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// `tma_load` to the same place, and on the same barrier, in each of the cluster's blocks that has a bit in
/// `ranks`.
__device__ inline void tma_load_multicast(uint32_t to, const CUtensorMap& map, int4 at,
                                          const Mbarrier& barrier, uint16_t ranks, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "h"(ranks), "l"(policy)
      : "memory");
}

/// Brings to L2 what `tma_load` would copy.
__device__ inline void tma_prefetch(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace turnout::gpu
