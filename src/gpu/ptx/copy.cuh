// Hopper's ways to fetch from global memory: by a thread, and by the copy engine.
#pragma once

#include <cuda.h>

#include "gpu/ptx/async_copies.cuh"
#include "gpu/ptx/mbarrier.cuh"

namespace turnout::gpu {

/// An L2 policy for bytes that are read once: they leave first, and spare what will be read again.
__device__ inline uint64_t evict_first_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t evict_normal_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// For bytes that a later kernel reads, and then discards: they leave last.
__device__ inline uint64_t evict_last_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void store_with_policy(uint64_t policy, void* to, uint2 words) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(words.x), "r"(words.y),
               "l"(policy)
               : "memory");
}

/// Fills `Bytes` bytes: the first `valid` from `from`, the rest with zeros.
template <int Bytes>
__device__ inline void cp_async(uint32_t to, const void* from, int valid) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
               "r"(valid)
               : "memory");
}

/// AsyncCopies `Bytes` bytes if `wanted`. Predicated, since a branch for each copy would cost a lone warp
/// more than the copy.
template <int Bytes>
__device__ inline void cp_async_if(bool wanted, uint32_t to, const void* from) {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
        "l"(from), "r"(static_cast<int>(wanted))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], %3; }" ::"r"(
            to),
        "l"(from), "r"(static_cast<int>(wanted)), "n"(Bytes)
        : "memory");
  }
}

/// AsyncCopies 16 bytes past L1 if `wanted`, and brings the rest of their 128 to L2; else writes zeros, and
/// reads nothing.
__device__ inline void cp_async_zfill(bool wanted, uint32_t to, const void* from, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B"
      " [%0], [%1], 16, p, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted)), "l"(policy)
      : "memory");
}

/// Orders this thread's ordinary accesses to shared memory before those of the tensor cores and the copy
/// engine.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// 16 bytes that no kernel is writing, or zeros if not `wanted`.
__device__ inline uint4 load_or_zero(bool wanted, const void* from, uint64_t policy) {
  uint4 words = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; "
      "@p ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(static_cast<int>(wanted)), "l"(policy)
      : "memory");
  return words;
}

/// `base` plus `count` steps, in one instruction.
__device__ inline const uint8_t* mad_wide(const void* base, uint32_t count, uint32_t step) {
  const uint8_t* address = nullptr;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(count), "r"(step), "l"(base));
  return address;
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// AsyncCopies `bytes`, a multiple of 16, and counts them on `barrier`. A warp's lanes take turns.
__device__ inline void tma_load_bulk(uint32_t to, const void* from, int bytes, const Mbarrier& barrier,
                                     uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// AsyncCopies one box of a 4-D tensor, zeros where it leaves the tensor, and counts its bytes on `barrier`.
__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int4 at, const Mbarrier& barrier,
                                uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "l"(policy)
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

}  // namespace turnout::gpu
