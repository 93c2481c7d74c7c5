// Clusters of blocks, which can read and write each other's shared memory, on sm_90 and later.
#pragma once

#include "gpu/ptx/mbarrier.cuh"

namespace turnout::gpu {

/// Each `cluster_wait` returns once all the cluster's threads that have not exited have arrived. An arrival
/// publishes no writes, other than barriers after `fence_barrier_init`.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// The same address in the shared memory of another block of the cluster, which must be running.
__device__ inline uint32_t mapa(uint32_t own, int rank) {
  uint32_t other = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(own), "r"(rank));
  return other;
}

/// Arrives on another block's barrier. It publishes no writes to that block.
__device__ inline void arrive_remote(const Mbarrier& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(barrier.address(), rank))
               : "memory");
}

/// Stores to another block's `to`, and counts the bytes on its `barrier`. That needs no fence.
__device__ inline void st_async(float4* to, float4 values, const Mbarrier& barrier, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          mapa(shared_address(to), rank)),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(mapa(barrier.address(), rank))
      : "memory");
}

template <class Word>
__device__ inline void st_async(Word* to, Word value, const Mbarrier& barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   mapa(shared_address(to), rank)),
               "r"(__builtin_bit_cast(uint32_t, value)), "r"(mapa(barrier.address(), rank))
               : "memory");
}

}  // namespace turnout::gpu
