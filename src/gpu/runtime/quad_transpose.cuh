// Turns an MMA accumulator's pairs into runs of eight values, for stores of 16 bytes. NVIDIA's cards only.
#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// Lane t of each quad (four lanes) gets every lane's word t.
__device__ __forceinline__ void transpose_in_quads(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(full_mask, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? got : words[low];
      words[low | bit] = upper ? words[low | bit] : got;
    }
  }
}

}  // namespace turnout::gpu
