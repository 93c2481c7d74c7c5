// What device code knows of its warp and of the kernels beside it.
#pragma once

#include "common/base.h"

/// For lambdas, as __forceinline__ is for functions.
#define TURNOUT_INLINE __attribute__((always_inline))

namespace turnout::gpu {

inline constexpr int warp_size = 32;
inline constexpr uint32_t whole_warp = 0xFFFFFFFFU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }

/// Lane 0's value. The compiler then knows that branches on it keep the warp together.
__device__ inline int uniform(int value) { return __shfl_sync(whole_warp, value, 0); }

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / warp_size)); }

__device__ inline uint32_t warp_max(uint32_t value) { return __reduce_max_sync(whole_warp, value); }
__device__ inline uint32_t warp_min(uint32_t value) { return __reduce_min_sync(whole_warp, value); }

/// Over the lanes whose index differs from this one's only in the bits from `From` to below `To`.
template <int From, int To>
__device__ inline float max_over_lanes(float value) {
#pragma unroll
  for (int distance = From; distance < To; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(whole_warp, value, distance));
  return value;
}

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(whole_warp, value, distance);
  return value;
}

/// Returns once the kernel launched before this one has ended and its writes can be read.
__device__ inline void wait_for_previous_kernel() { cudaGridDependencySynchronize(); }

/// Once every thread has called this or ended, the next kernel may start, if it was launched early.
__device__ inline void let_next_kernel_start() { cudaTriggerProgrammaticLaunchCompletion(); }

}  // namespace turnout::gpu
