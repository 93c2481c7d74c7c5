// cp.async: one thread's asynchronous copies from global to shared memory.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

// NOLINTBEGIN(bugprone-branch-clone): it takes all assembly statements for the same

/// Fills `Bytes` bytes: the first `valid` from `from`, the rest with zeros.
template <int Bytes>
__device__ inline void cp_async(uint32_t to, const void* from, int valid) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
               "r"(valid)
               : "memory");
}

/// The same for 16 bytes, bypassing L1.
__device__ inline void cp_async_cg(uint32_t to, const void* from, int valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid)
               : "memory");
}

/// The same for 4 bytes, with no prefetch of their neighbours.
__device__ inline void cp_async_word(uint32_t to, const void* from, int valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
}

/// Copies `Bytes` bytes if `wanted`. It is predicated, since a branch for each copy would cost a single
/// producer warp more than the copy.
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

// NOLINTEND(bugprone-branch-clone)

/// If `wanted`, copies 16 bytes, bypassing L1, and prefetches the rest of their cache line to L2. Otherwise
/// it writes zeros and reads nothing.
__device__ inline void cp_async_zfill(bool wanted, uint32_t to, const void* from, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B"
      " [%0], [%1], 16, p, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted)), "l"(policy)
      : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once all but this thread's newest `Pending` committed groups are complete.
template <int Pending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A copy's source address, `base + count * step`, in one instruction.
__device__ inline const uint8_t* mad_wide(const void* base, uint32_t count, uint32_t step) {
  const uint8_t* address = nullptr;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(count), "r"(step), "l"(base));
  return address;
}

}  // namespace turnout::gpu
