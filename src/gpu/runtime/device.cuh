// The device layer: lanes, shuffles, loads and dependent launches, under one set of names for CUDA and HIP.
//
// A wave is the lanes that multiply a matrix tile together: 32 on NVIDIA's cards and 64 on AMD's. A warp is
// always 32 lanes, and so half a wave on AMD's.
#pragma once

#ifdef TURNOUT_HIP
#include "gpu/runtime/hip_device.cuh"
#else
#include "gpu/runtime/cuda_device.cuh"
#endif

/// For lambdas, as __forceinline__ is for functions.
#define TURNOUT_INLINE __attribute__((always_inline))

namespace turnout::gpu {

inline constexpr int warp_size = 32;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int wave_lane() { return static_cast<int>(threadIdx.x % wave_size); }
__device__ inline int wave_index() { return uniform(static_cast<int>(threadIdx.x / wave_size)); }

/// Over the lanes whose index differs from this one's only in the bits from `From` to below `To`.
template <int From, int To>
__device__ inline float max_over_lanes(float value) {
#pragma unroll
  for (int distance = From; distance < To; distance *= 2) value = fmaxf(value, shuffle_xor(value, distance));
  return value;
}

template <int From, int To>
__device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = To / 2; distance >= From; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

__device__ inline float warp_sum(float value) { return sum_over_lanes<1, warp_size>(value); }

/// The sum over this lane and the lower ones of its warp.
template <class T>
__device__ inline T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T lower = shuffle_up(value, distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

}  // namespace turnout::gpu
