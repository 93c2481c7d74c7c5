// wgmma: a warpgroup's asynchronous matrix multiply, which only Hopper has.
#pragma once

#include "base/base.h"
#include "gpu/ptx/wgmma_operands.cuh"
#include "turnout/tensor.h"

namespace turnout::gpu {

/// Comes between writing a register and the `wgmma` that uses it.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Returns once all but the newest `Pending` committed groups are done.
template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a register's uses or its definition across this point.
__device__ inline void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int Count>
__device__ inline void fence_operand(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(values[i]);  // nvcc does not always unroll a range
}

/// Describes B: columns of 128 bytes each under the 128-byte swizzle, eight to an aligned 1024 bytes.
/// `address` is that of the first column, plus 32 for each wgmma already issued along K.
__device__ inline uint64_t smem_descriptor(uint32_t address) {
  constexpr uint64_t group_stride = uint64_t{1024 / 16} << 32;
  constexpr uint64_t swizzle_128 = uint64_t{1} << 62;
  return swizzle_128 | group_stride | address / 16;
}

/// Describes the B of `wgmma_transposed`: rows of 128 bytes under the same swizzle, a row for each step along
/// K. The next 64 columns are `block_bytes` further on.
__device__ inline uint64_t transposed_smem_descriptor(uint32_t address, int block_bytes) {
  return smem_descriptor(address) | static_cast<uint32_t>(block_bytes) / 16 << 16;
}

/// The operand `bytes` further on in shared memory.
__device__ inline uint64_t advance_descriptor(uint64_t operand, int bytes) {
  return (operand & 0xFFFFFFFF00000000U) | (static_cast<uint32_t>(operand) + bytes / 16);
}

// `inputs` says where A is, and `transposes` is the immediates that only 16-bit types have.
// clang-format off
#define TURNOUT_A_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define TURNOUT_A_SHARED "l"(a)
#define TURNOUT_WGMMA_OF(width, types, options, inputs, operands, flag)                                   \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #width \
               types " {" TURNOUT_NAMES_##width "}, " operands ", add, 1, 1" options "; }"                \
               : TURNOUT_ACC_##width                                                                      \
               : TURNOUT_A_##inputs, "l"(b), "r"(static_cast<int>(add)))
#define TURNOUT_WGMMA(width, inputs, transposes, operands, flag)                                          \
  if constexpr (Width == (width) && Type == DType::bf16)                                                  \
    TURNOUT_WGMMA_OF(width, "k16.f32.bf16.bf16", ", " transposes, inputs, operands, flag);                \
  if constexpr (Width == (width) && Type == DType::fp16)                                                  \
    TURNOUT_WGMMA_OF(width, "k16.f32.f16.f16", ", " transposes, inputs, operands, flag);                  \
  if constexpr (Width == (width) && Type == DType::e4m3)                                                  \
    TURNOUT_WGMMA_OF(width, "k32.f32.e4m3.e4m3", "", inputs, operands, flag);

/// 64 rows of `a` times `Width` columns of `b`, over 32 bytes of each, stored in or added to the first
/// `Width / 2` accumulators. Each warp holds 16 rows as `mma` does, with four for each eight columns.
template <DType Type, int Width, int Capacity>
__device__ inline void wgmma(float (&acc)[Capacity], const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(Width % 16 == 0 && Width <= 144 && Width / 2 <= Capacity);
  TURNOUT_WGMMA(16, REGISTERS, "0", "{%8, %9, %10, %11}, %12", "%13")
  TURNOUT_WGMMA(32, REGISTERS, "0", "{%16, %17, %18, %19}, %20", "%21")
  TURNOUT_WGMMA(48, REGISTERS, "0", "{%24, %25, %26, %27}, %28", "%29")
  TURNOUT_WGMMA(64, REGISTERS, "0", "{%32, %33, %34, %35}, %36", "%37")
  TURNOUT_WGMMA(80, REGISTERS, "0", "{%40, %41, %42, %43}, %44", "%45")
  TURNOUT_WGMMA(96, REGISTERS, "0", "{%48, %49, %50, %51}, %52", "%53")
  TURNOUT_WGMMA(112, REGISTERS, "0", "{%56, %57, %58, %59}, %60", "%61")
  TURNOUT_WGMMA(128, REGISTERS, "0", "{%64, %65, %66, %67}, %68", "%69")
  TURNOUT_WGMMA(144, REGISTERS, "0", "{%72, %73, %74, %75}, %76", "%77")
}

/// `wgmma` of 16-bit values that always adds, where `b` is a `transposed_smem_descriptor`.
template <DType Type, int Capacity, int Width = 2 * Capacity>
__device__ inline void wgmma_transposed(float (&acc)[Capacity], const uint32_t (&a)[4], uint64_t b) {
  static_assert((Width == 64 || Width == 128 || Width == 256) && Type != DType::e4m3);
  constexpr bool add = true;
  TURNOUT_WGMMA(64, REGISTERS, "1", "{%32, %33, %34, %35}, %36", "%37")
  TURNOUT_WGMMA(128, REGISTERS, "1", "{%64, %65, %66, %67}, %68", "%69")
  TURNOUT_WGMMA(256, REGISTERS, "1", "{%128, %129, %130, %131}, %132", "%133")
}

/// `wgmma_ss` of 16-bit values, where `a` is a `transposed_smem_descriptor`.
template <DType Type, int Capacity, int Width = 2 * Capacity>
__device__ inline void wgmma_ss_transposed_a(float (&acc)[Capacity], uint64_t a, uint64_t b, bool add) {
  static_assert((Width == 32 || Width == 64) && Type != DType::e4m3);
  TURNOUT_WGMMA(32, SHARED, "1, 0", "%16, %17", "%18")
  TURNOUT_WGMMA(64, SHARED, "1, 0", "%32, %33", "%34")
}

/// `wgmma` where `a` is a `smem_descriptor` too.
template <DType Type, int Capacity, int Width = 2 * Capacity>
__device__ inline void wgmma_ss(float (&acc)[Capacity], uint64_t a, uint64_t b, bool add) {
  static_assert(Width == 32 || Width == 64 || Width == 128);
  TURNOUT_WGMMA(32, SHARED, "0, 0", "%16, %17", "%18")
  TURNOUT_WGMMA(64, SHARED, "0, 0", "%32, %33", "%34")
  TURNOUT_WGMMA(128, SHARED, "0, 0", "%64, %65", "%66")
}
// clang-format on

}  // namespace turnout::gpu
