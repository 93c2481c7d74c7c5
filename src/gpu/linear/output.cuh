#pragma once

#include "base/calls/linear.h"
#include "gpu/dequant/pairs.cuh"

namespace turnout::gpu {

/// Raw, so that the load can be issued long before its value is needed.
__device__ inline uint32_t bias_bits(const LinearOutput& out, int token, int row) {
  return out.bias.data != nullptr ? float_bits(out.bias, token, row) : 0;
}

__device__ inline void store_output(const LinearOutput& out, int64_t index, float product, uint32_t bias) {
  const float value = product + float_of(bias, out.bias.dtype);
  if (out.dtype == DType::fp32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] = static_cast<uint16_t>(pack_as(out.dtype, value, 0));
  }
}

}  // namespace turnout::gpu
