// HIP's side of the device layer, for gfx942 and gfx950. `cuda_device.cuh` says what each function does.
//
// The two warps of a wave may diverge, so no function of a warp reads the other one's lanes.
#pragma once

#include <hip/hip_runtime.h>

#include <cmath>

#include "base/base.h"

// AMD's kernels read their parameters in place anyway.
#ifndef __grid_constant__
#define __grid_constant__  // NOLINT(bugprone-reserved-identifier)
#endif

namespace turnout::gpu {

inline constexpr int wave_size = 64;
inline constexpr int sm_threads = 2048;

__device__ inline int no_hoist(int value) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

__device__ inline int reread_thread_index() { return no_hoist(static_cast<int>(threadIdx.x)); }

template <class T>
__device__ inline T wave_shuffle(T value, int lane) {
  if constexpr (sizeof(T) == 8) {
    const auto bits = static_cast<uint64_t>(value);
    return static_cast<T>(wave_shuffle(static_cast<uint32_t>(bits), lane) |
                          uint64_t{wave_shuffle(static_cast<uint32_t>(bits >> 32), lane)} << 32);
  } else {
    return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(4 * lane, __builtin_bit_cast(int, value)));
  }
}

template <class T>
__device__ inline T shuffle(T value, int lane) {
  return wave_shuffle(value, static_cast<int>(threadIdx.x & 32U) | (lane & 31));
}

template <class T>
__device__ inline T shuffle_xor(T value, int distance) {
  return wave_shuffle(value, static_cast<int>(threadIdx.x % wave_size) ^ distance);
}

template <class T>
__device__ inline T shuffle_up(T value, int distance) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  return shuffle(value, lane >= distance ? lane - distance : lane);
}

__device__ inline uint32_t ballot(bool vote) {
  return static_cast<uint32_t>(__builtin_amdgcn_ballot_w64(vote) >> (threadIdx.x & 32U));
}
__device__ inline bool any_in_wave(bool vote) { return __builtin_amdgcn_ballot_w64(vote) != 0; }

template <class T, class Join>
__device__ inline T over_warp(T value, Join join) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = join(value, shuffle_xor(value, distance));
  return value;
}

__device__ inline uint32_t warp_max(uint32_t value) {
  return over_warp(value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
}
__device__ inline uint32_t warp_min(uint32_t value) {
  return over_warp(value, [](uint32_t a, uint32_t b) { return a < b ? a : b; });
}
__device__ inline int warp_sum(int value) {
  return over_warp(value, [](int a, int b) { return a + b; });
}

__device__ inline int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / 32); }

__device__ inline void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class Storage>
__device__ inline Storage& shared_storage() {
  HIP_DYNAMIC_SHARED(uint4, launch_shared_memory)
  return *reinterpret_cast<Storage*>(launch_shared_memory);
}

/// No kernel starts early here, so caches need no care and nothing waits.
template <class T>
__device__ inline T load_cache_global(const T* address) {
  return *address;
}
template <class T>
__device__ inline T load_streaming(const T* address) {
  return *address;
}
__device__ inline void discard_line(const void* /*address*/) {}
__device__ inline void griddepcontrol_wait() {}
__device__ inline void griddepcontrol_launch_dependents() {}

__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

/// HIP's own __byte_perm indexes an array, which would lie in scratch memory.
__device__ inline uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t bytes =
      (selector & 0x7U) | (selector & 0x70U) << 4 | (selector & 0x700U) << 8 | (selector & 0x7000U) << 12;
  return __builtin_amdgcn_perm(high, low, bytes);
}

__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  return byte_perm(low, high, selector);
}

__device__ inline uint32_t min_u16x2(uint32_t a, uint32_t b) {
  return min(a & 0xFFFFU, b & 0xFFFFU) | min(a >> 16, b >> 16) << 16;
}

__device__ inline float min_nan(float value, float upper) { return value > upper ? upper : value; }
__device__ inline float max_nan(float value, float lower) { return value < lower ? lower : value; }

__device__ inline float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
__device__ inline float fast_rsqrt(float value) { return 1 / sqrtf(value); }
__device__ inline float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

}  // namespace turnout::gpu
