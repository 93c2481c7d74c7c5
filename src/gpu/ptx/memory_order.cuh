// Global memory that other blocks read or write while this one runs. All these bypass L1.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

template <class T>
__device__ inline T load_relaxed(const void* from) {
  T words;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(from));
  } else {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(words) : "l"(from));
  }
  return words;
}

__device__ inline void store_relaxed(uint32_t* to, uint32_t bits) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(bits));
}

/// A thread that sees the new count by `load_acquire` also sees the writes that came before this.
__device__ inline void red_add_release(int32_t* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline int load_acquire(const int32_t* counter) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

}  // namespace turnout::gpu
