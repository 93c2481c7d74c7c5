// Two bf16 or fp16 values in one register, the first in the low half.
#pragma once

#ifndef TURNOUT_HIP
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <type_traits>

#include "formats/weight_data.h"
#include "gpu/runtime/device.cuh"
#include "turnout/tensor.h"

namespace turnout::gpu {

#ifdef TURNOUT_HIP

template <DType Type>
struct Pair;

template <>
struct Pair<DType::fp16> {
  using Native = _Float16 __attribute__((vector_size(4)));

  static __device__ Native native(uint32_t pair) { return __builtin_bit_cast(Native, pair); }
  static __device__ uint32_t bits(Native value) { return __builtin_bit_cast(uint32_t, value); }

  static __device__ uint32_t pack(float low, float high) {
    return bits(Native{static_cast<_Float16>(low), static_cast<_Float16>(high)});
  }
  static __device__ float2 unpack(uint32_t pair) {
    return {static_cast<float>(native(pair)[0]), static_cast<float>(native(pair)[1])};
  }
  static __device__ uint32_t multiply(uint32_t a, uint32_t b) { return bits(native(a) * native(b)); }
  static __device__ uint32_t subtract(uint32_t a, uint32_t b) { return bits(native(a) - native(b)); }
};

/// These cards have no bf16 arithmetic. Truncating is enough, since the decoders' results are exact.
template <>
struct Pair<DType::bf16> {
  static __device__ uint32_t pack(float low, float high) {
    return bf16_code(low) | uint32_t{bf16_code(high)} << 16;
  }
  static __device__ float2 unpack(uint32_t pair) { return {bf16_value(pair), bf16_value(pair >> 16)}; }

  static __device__ uint32_t multiply(uint32_t a, uint32_t b) {
    return upper_halves(unpack(a).x * unpack(b).x, unpack(a).y * unpack(b).y);
  }
  static __device__ uint32_t subtract(uint32_t a, uint32_t b) {
    return upper_halves(unpack(a).x - unpack(b).x, unpack(a).y - unpack(b).y);
  }

 private:
  static __device__ uint32_t upper_halves(float low, float high) {
    return bits_of(low) >> 16 | (bits_of(high) & 0xFFFF0000U);
  }
};

#else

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

#endif

template <DType Type>
__device__ inline void multiply_pairs(uint32_t (&pairs)[4], uint32_t factors) {
#pragma unroll
  for (uint32_t& pair : pairs) pair = Pair<Type>::multiply(pair, factors);
}

__device__ inline uint32_t pack_as(DType dtype, float low, float high) {
  return dtype == DType::bf16 ? Pair<DType::bf16>::pack(low, high) : Pair<DType::fp16>::pack(low, high);
}

/// `load_float` with no branches, for the three dtypes that biases, gates and logits have. It is separate
/// from `float_bits`, so that a load can be issued long before its value is needed.
__device__ inline float float_of(uint32_t bits, DType dtype) {
  if (dtype == DType::fp16) return Pair<DType::fp16>::unpack(bits).x;
  return __uint_as_float(dtype == DType::bf16 ? bits << 16 : bits);
}

__device__ inline uint32_t float_bits(const Array2d& array, int64_t row, int64_t column) {
  const int64_t at = array.index(row, column);
  if (array.dtype == DType::fp32) return static_cast<const uint32_t*>(array.data)[at];
  return static_cast<const uint16_t*>(array.data)[at];
}

__device__ inline float float_of(const Array2d& array, int64_t row, int64_t column) {
  return float_of(float_bits(array, row, column), array.dtype);
}

/// Calls `body` with bf16 or fp16 as an integral constant.
template <class Body>
void with_dtype(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(std::integral_constant<DType, DType::bf16>{});
  body(std::integral_constant<DType, DType::fp16>{});
}

}  // namespace turnout::gpu
