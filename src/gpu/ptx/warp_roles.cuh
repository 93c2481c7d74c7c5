// What warp specialisation needs, on sm_90 and later: one lane to act for a warp, and registers by role.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

inline constexpr int warpgroup_size = 128;

/// True in one lane. The whole warp calls it.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Gives up, or takes, registers, so that each thread of this warpgroup has `Count`.
template <int Count>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace turnout::gpu
