// Two bf16 or fp16 values in one register, the first in the low half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/base.h"
#include "turnout/tensor.h"

namespace turnout::gpu {

template <DType Type>
struct Pair {
  static_assert(Type == DType::bf16 || Type == DType::fp16);
  using Native = std::conditional_t<Type == DType::bf16, __nv_bfloat162, __half2>;

  static __device__ Native native(uint32_t pair) {
    Native value;
    memcpy(static_cast<void*>(&value), &pair, sizeof pair);
    return value;
  }

  static __device__ uint32_t bits(Native value) {
    uint32_t pair = 0;
    memcpy(&pair, &value, sizeof pair);
    return pair;
  }

  static __device__ uint32_t pack(float low, float high) {
    if constexpr (Type == DType::bf16) {
      return bits(__floats2bfloat162_rn(low, high));
    } else {
      return bits(__floats2half2_rn(low, high));
    }
  }

  static __device__ float2 unpack(uint32_t pair) {
    if constexpr (Type == DType::bf16) {
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
    } else {
      return __half22float2(native(pair));
    }
  }

  static __device__ uint32_t multiply(uint32_t a, uint32_t b) { return bits(__hmul2(native(a), native(b))); }
  static __device__ uint32_t subtract(uint32_t a, uint32_t b) { return bits(__hsub2(native(a), native(b))); }

  /// One half of `pair`, twice. It costs nothing as the operand of a packed instruction.
  static __device__ uint32_t repeat(uint32_t pair, int half) {
    const Native value = native(pair);
    return bits(half == 0 ? Native(value.x, value.x) : Native(value.y, value.y));
  }
};

/// Calls `body` with bf16 or fp16 as an integral constant.
template <class Body>
void with_dtype(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(std::integral_constant<DType, DType::bf16>{});
  body(std::integral_constant<DType, DType::fp16>{});
}

}  // namespace turnout::gpu
