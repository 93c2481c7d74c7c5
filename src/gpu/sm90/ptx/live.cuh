// Global memory that other blocks read or write while this one runs. These bypass L1, and order nothing.
#pragma once

#include "common/base.h"

namespace turnout::gpu::sm90 {

template <class T>
__device__ inline T load_live(const void* from) {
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

__device__ inline void store_live(uint32_t* to, uint32_t bits) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(bits));
}

}  // namespace turnout::gpu::sm90
