#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// `value`, by a way that the compiler cannot see through. It then keeps it in registers, where it would
/// otherwise work it out again in every turn of a loop.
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
