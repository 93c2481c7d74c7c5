// NVIDIA's instructions for one warp's matrix multiply, and for loading its operands.
#pragma once

#include "base/base.h"
#include "turnout/tensor.h"

namespace turnout::gpu {

#define TURNOUT_MMA(shape_and_types)                                                                         \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// Adds 16 rows of `a` times 8 columns of `b`, over 32 bytes of each. Lane 4g + t holds words t and 4 + t: of
/// row g in a[0] and a[2], of row g + 8 in a[1] and a[3], and of column g in b0 and b1. Its accumulators are
/// columns 2t and 2t + 1 of row g, then of row g + 8.
template <DType Type>
__device__ inline void mma(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(Type == DType::bf16 || Type == DType::fp16 || Type == DType::e4m3);
  if constexpr (Type == DType::bf16) TURNOUT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (Type == DType::fp16) TURNOUT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (Type == DType::e4m3) TURNOUT_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
}

#undef TURNOUT_MMA

/// Loads four matrices of 8 rows x 16 bytes. Lane 8m + r gives the address of row r of matrix m, and lane
/// 4r + w gets word w of row r of each.
__device__ inline void ldmatrix(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

/// The same, but lane 4c + r gets the 16 bits at column c of rows 2r and 2r + 1.
__device__ inline void ldmatrix_trans(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

}  // namespace turnout::gpu
