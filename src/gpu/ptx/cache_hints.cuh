// Global loads, stores and prefetches that tell L2 what to keep.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

/// For bytes that are read once: L2 evicts them first, and so keeps what will be read again.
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

/// For bytes that a later kernel reads and then discards.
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

__device__ inline void store_with_policy(uint64_t policy, void* to, uint4 words) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w), "l"(policy)
               : "memory");
}

/// Loads 16 bytes that no kernel is writing, or gives zeros if not `wanted`.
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

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Loads a word, for which L2 fetches all the aligned 256 bytes around it.
__device__ inline uint32_t load_fetching_256(const void* address) {
  uint32_t word = 0;
  asm volatile("ld.global.L1::no_allocate.L2::256B.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

/// Loads a word, and brings its whole line to L2 but not to L1, where it could go stale.
__device__ inline uint32_t load_fetching_line(const void* at) {
  uint32_t word = 0;
  asm volatile("ld.global.L1::no_allocate.L2::128B.u32 %0, [%1];" : "=r"(word) : "l"(at));
  return word;
}

}  // namespace turnout::gpu
