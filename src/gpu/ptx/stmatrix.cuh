// stmatrix: the inverse of ldmatrix, on sm_90 and later.
#pragma once

#include <cstdint>

namespace turnout::gpu {

/// Stores the transposes of two 8 x 8 matrices of 16-bit values. Lanes 0 to 15 give the rows' addresses.
__device__ inline void stmatrix_transposed(uint32_t address, const uint32_t (&words)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(words[0]),
               "r"(words[1])
               : "memory");
}

}  // namespace turnout::gpu
