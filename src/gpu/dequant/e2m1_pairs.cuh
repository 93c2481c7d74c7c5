// E2M1 codes, which MXFP4 and NVFP4 share, as 16-bit values. A code's bits are moved onto those of the wider
// float, where they read as its value times a tiny power of two. That holds for the subnormal code too.
#pragma once

#include "gpu/dequant/fragments.cuh"

namespace turnout::gpu {

/// Eight codes in nibble order, times 2^-126 in bf16 or 2^-14 in fp16.
template <DType Type, class Shifts = ShiftsFor<1>>
__device__ inline void e2m1_pairs(uint32_t word, uint32_t (&out)[4]) {
  if constexpr (Type == DType::bf16) {
    // Of each byte: the high nibble's sign goes to bit 15 and its magnitude to bits 6 to 8, where bf16 wants
    // them, and the low nibble's go four bits lower.
    const uint32_t low = select_bits(0x88008800U, Shifts::left(word, 8), Shifts::left(word, 2));
    const uint32_t high = select_bits(0x88008800U, word, word >> 6);
    const uint32_t spread[4] = {Shifts::left(low, 4), low, Shifts::left(high, 4), high};
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = spread[i] & 0x81C081C0U;
  } else {
    const uint32_t even = (word << 1 & 0x0E0E0E0EU) | (word << 4 & 0x80808080U);
    const uint32_t odd = (word >> 3 & 0x0E0E0E0EU) | (word & 0x80808080U);
    out[0] = byte_perm(even, 0, 0x2404);
    out[1] = byte_perm(odd, 0, 0x2404);
    out[2] = even & 0xFF00FF00U;
    out[3] = odd & 0xFF00FF00U;
  }
}

}  // namespace turnout::gpu
