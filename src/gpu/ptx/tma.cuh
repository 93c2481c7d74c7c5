// Copies between global and shared memory by the tensor memory accelerator (TMA), on sm_90 and later.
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

/// Stores one box of a 4-D tensor, as far as it is in bounds.
__device__ inline void tma_store(const CUtensorMap& map, int4 at, uint32_t from, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], "
      "%6;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from), "l"(policy)
      : "memory");
}

__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Returns once all but this thread's newest `Pending` committed groups of stores are complete.
template <int Pending>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Returns once all of this thread's committed stores have read their shared memory.
__device__ inline void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void store_shared(uint32_t to, uint2 words) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(words.x), "r"(words.y) : "memory");
}

/// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace turnout::gpu
