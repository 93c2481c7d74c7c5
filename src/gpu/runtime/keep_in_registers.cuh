#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// Returns `value` through a shuffle that the compiler cannot see through. ptxas then keeps it in registers,
/// where it would otherwise recompute it in every iteration of a loop.
template <class T>
__device__ __forceinline__ T keep_in_registers(T value) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, static_cast<const void*>(&value), sizeof value);
#pragma unroll
  for (uint32_t& word : words) word = shuffle(word, lane_index());
  memcpy(static_cast<void*>(&value), words, sizeof value);
  return value;
}

}  // namespace turnout::gpu
