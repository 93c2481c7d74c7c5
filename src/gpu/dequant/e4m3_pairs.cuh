// e4m3 and e4m3fnuz codes as 16-bit values, which hold each of them exactly.
#pragma once

#include "gpu/dequant/pairs.cuh"

#if __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>
#endif

namespace turnout::gpu {

/// The two codes in half `half` of `word`, as fp16.
__device__ inline uint32_t e4m3_fp16_pair(uint32_t word, int half) {
#if __CUDA_ARCH__ >= 890
  // Split by a move, which the conversion absorbs; a shift would cost an instruction.
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return Pair<DType::fp16>::bits(__nv_cvt_fp8x2_to_halfraw2(halves[half], __NV_E4M3));
#else
  // sm_80 has no such instruction, and gfx942's reads e4m3fnuz. On fp16's bits a code reads as its value /
  // 256, and only NaN's carries into the top bit of the exponent.
  const uint32_t codes = byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const uint32_t magnitudes = codes >> 1 & 0x3F803F80U;
  const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
  return Pair<DType::fp16>::multiply(magnitudes | nans | (codes & 0x80008000U), 0x5C005C00U);
#endif
}

/// The same for e4m3fnuz. On fp16's bits a code reads as its value / 128.
__device__ inline uint32_t e4m3fnuz_fp16_pair(uint32_t word, int half) {
  const uint32_t codes = byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const uint32_t magnitudes = codes >> 1 & 0x3F803F80U;
  const uint32_t signs = codes & 0x80008000U;
  // NaN has a sign, and the one magnitude that does not carry into it.
  const uint32_t nans = signs & ~(magnitudes + 0x7F807F80U);
  return Pair<DType::fp16>::multiply(magnitudes | signs | (nans - (nans >> 15)), 0x58005800U);
}

template <DType Fp8 = DType::e4m3>
__device__ inline float2 e4m3_values(uint32_t word, int half) {
  return Pair<DType::fp16>::unpack(Fp8 == DType::e4m3 ? e4m3_fp16_pair(word, half)
                                                      : e4m3fnuz_fp16_pair(word, half));
}

template <DType Type, DType Fp8 = DType::e4m3>
__device__ inline uint32_t e4m3_pair(uint32_t word, int half) {
  if constexpr (Type == DType::fp16) {
    return Fp8 == DType::e4m3 ? e4m3_fp16_pair(word, half) : e4m3fnuz_fp16_pair(word, half);
  } else {
    // Four significant bits, so the top of an fp32 is the bf16.
    const float2 values = e4m3_values<Fp8>(word, half);
    return byte_perm(bits_of(values.x), bits_of(values.y), 0x7632);
  }
}

/// Eight codes.
template <DType Type, DType Fp8 = DType::e4m3>
__device__ inline uint4 e4m3_pairs(uint32_t first, uint32_t second) {
  return {e4m3_pair<Type, Fp8>(first, 0), e4m3_pair<Type, Fp8>(first, 1), e4m3_pair<Type, Fp8>(second, 0),
          e4m3_pair<Type, Fp8>(second, 1)};
}

}  // namespace turnout::gpu
