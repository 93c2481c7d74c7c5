// As much of HIP as the portable kernels use, for the host's compiler. `wave.h` runs them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "../wave.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define HIP_DYNAMIC_SHARED(Type, name) auto* name = static_cast<Type*>(emulated::shared_memory());

#define threadIdx emulated::place.thread
#define blockIdx emulated::place.block
#define blockDim emulated::place.threads
#define gridDim emulated::place.blocks

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};
using uint2 = Two<uint32_t>;
using float2 = Two<float>;
using uint4 = Four<uint32_t>;
using int4 = Four<int>;
using float4 = Four<float>;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }
inline float normcdff(float value) { return erfcf(-value * 0.70710678F) / 2; }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift);

template <class T>
T __ldg(const T* address) {
  return *address;
}

/// One lane runs at a time.
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }

#define __syncthreads emulated::sync_block
#define __threadfence()
#define __builtin_amdgcn_ds_bpermute emulated::permute
#define __builtin_amdgcn_readfirstlane(value) emulated::permute(0, value)
#define __builtin_amdgcn_ballot_w64 emulated::ballot
#define __builtin_amdgcn_wave_barrier() emulated::ballot(true)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_perm emulated::permute_bytes
#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_rcpf __frcp_rn
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) emulated::mfma(turnout::DType::bf16, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) emulated::mfma(turnout::DType::fp16, a, b, c)
// NOLINTEND(bugprone-reserved-identifier)

using dim3 = int;
using hipStream_t = void*;
using hipError_t = int;
inline constexpr hipError_t hipSuccess = 0;

struct hipDeviceProp_t {
  const char* gcnArchName;
  int multiProcessorCount;
  size_t sharedMemPerBlock;
};

inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int /*ordinal*/) {
  *properties = {"gfx942:sramecc+:xnack-", 5, emulated::max_shared_bytes};
  return hipSuccess;
}
inline hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
inline hipError_t hipGetDevice(int* ordinal) { return *ordinal = 0, hipSuccess; }
inline hipError_t hipSetDevice(int /*ordinal*/) { return hipSuccess; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t /*error*/) { return ""; }

template <class Params>
void hipLaunchKernelGGL(void (*kernel)(Params), dim3 blocks, dim3 threads, size_t shared_bytes,
                        hipStream_t /*stream*/, const Params& params) {
  emulated::launch(blocks, threads, shared_bytes, [&] { kernel(params); });
}
