#pragma once

#include "common/base.h"

namespace turnout::gpu::sm90 {

/// Bytes `First` and `Second` of `word`, each sign-extended to 16 bits.
template <uint32_t First, uint32_t Second>
__device__ inline uint32_t sign_extended_bytes(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(First * 0x11 + Second * 0x1100 + 0x8080));
  return word;
}

}  // namespace turnout::gpu::sm90
