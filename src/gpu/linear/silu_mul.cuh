#pragma once

#include "base/calls/linear.h"
#include "gpu/norm/rms_norm.cuh"

namespace turnout::gpu {

/// Eight values of silu(gate) * up.
template <DType Type>
__device__ inline uint4 silu_mul_vector(uint4 gates, uint4 ups) {
  constexpr float minus_log2_e = -1.4426950409F;
  Fp32x8 values(gates, Type);
  const Fp32x8 factors(ups, Type);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float gate = values.values[i];
    values.values[i] = gate * fast_reciprocal(1 + fast_exp2(minus_log2_e * gate)) * factors.values[i];
  }
  return values.packed(Type, 1);
}

}  // namespace turnout::gpu
