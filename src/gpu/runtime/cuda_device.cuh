// CUDA's side of the device layer. Include `device.cuh`.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

inline constexpr int wave_size = 32;
inline constexpr uint32_t full_mask = 0xFFFFFFFFU;

/// The threads that an SM holds, which launch bounds must not exceed.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
inline constexpr int sm_threads = 2048;
#else
inline constexpr int sm_threads = 1536;
#endif

/// Returns `value`. AMD's compiler then hoists nothing that depends on it out of a loop; nvcc needs no such
/// help.
__device__ inline int no_hoist(int value) { return value; }

/// `threadIdx.x` for a rare path: nothing that depends on it is computed early, at the cost of the common
/// path's registers.
__device__ inline int reread_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// The value of lane `lane` % 32.
template <class T>
__device__ inline T shuffle(T value, int lane) {
  return __shfl_sync(full_mask, value, lane);
}

/// The value of the lane of this wave whose index differs by the bits of `distance`.
template <class T>
__device__ inline T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(full_mask, value, distance);
}

/// The value of the lane `distance` lower, or this one's own if there is none.
template <class T>
__device__ inline T shuffle_up(T value, int distance) {
  return __shfl_up_sync(full_mask, value, distance);
}

__device__ inline uint32_t ballot(bool vote) { return __ballot_sync(full_mask, static_cast<int>(vote)); }
__device__ inline bool any_in_wave(bool vote) { return __any_sync(full_mask, static_cast<int>(vote)) != 0; }

__device__ inline uint32_t warp_max(uint32_t value) { return __reduce_max_sync(full_mask, value); }
__device__ inline uint32_t warp_min(uint32_t value) { return __reduce_min_sync(full_mask, value); }
__device__ inline int warp_sum(int value) { return __reduce_add_sync(full_mask, value); }

/// Lane 0's value. The compiler then knows that branches on it keep the wave together.
__device__ inline int uniform(int value) { return shuffle(value, 0); }

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// Orders the accesses of a wave's lanes to shared memory.
__device__ inline void sync_wave() { __syncwarp(); }

/// The launch's dynamic shared memory.
template <class Storage>
__device__ inline Storage& shared_storage() {
  extern __shared__ uint4 launch_shared_memory[];
  return *reinterpret_cast<Storage*>(launch_shared_memory);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Bypasses L1, which may be stale in a kernel that started early.
template <class T>
__device__ inline T load_cache_global(const T* address) {
  return __ldcg(address);
}

/// Reads what will not be read again.
template <class T>
__device__ inline T load_streaming(const T* address) {
  return __ldcs(address);
}

/// Discards 128 aligned bytes, whose value is then undefined. L2 need not write them back.
__device__ inline void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

/// Returns once the kernel launched before this one has ended and its writes can be read.
__device__ inline void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// Once a thread of every block has called this, the next kernel may start, if it was launched early.
__device__ inline void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// The bits of `set` under `mask`, and of `clear` elsewhere. Left to itself, the compiler folds the mask into
/// later ones and spends more instructions.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t bits = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(set), "r"(mask), "r"(clear));
  return bits;
}

/// Byte i is that of {low, high} which nibble i of `selector` names.
__device__ inline uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

/// `byte_perm` without the instruction that masks `selector`. A top bit there spreads the sign.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

/// The minimum of each 16-bit half.
__device__ inline uint32_t min_u16x2(uint32_t a, uint32_t b) { return __vminu2(a, b); }

/// Unlike fminf and fmaxf, these keep NaN.
__device__ inline float min_nan(float value, float upper) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(upper));
  return value;
}
__device__ inline float max_nan(float value, float lower) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(lower));
  return value;
}

__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
__device__ inline float fast_rsqrt(float value) { return rsqrtf(value); }
__device__ inline float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace turnout::gpu
