// Eight neighbouring values in fp32, converted from or to a dtype that is known only at run time.
#pragma once

#include "gpu/dequant/e4m3_pairs.cuh"

namespace turnout::gpu {

struct Fp32x8 {
  float values[8] = {};

  Fp32x8() = default;

  /// Of bf16 or fp16.
  __device__ Fp32x8(uint4 codes, DType dtype) {
    const uint32_t pairs[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair =
          dtype == DType::fp16 ? Pair<DType::fp16>::unpack(pairs[i]) : Pair<DType::bf16>::unpack(pairs[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  __device__ Fp32x8(float4 low, float4 high)
      : values{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w} {}

  /// Of e4m3.
  __device__ Fp32x8(uint2 codes, float scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = e4m3_values(i < 2 ? codes.x : codes.y, i % 2);
      values[2 * i] = pair.x * scale;
      values[2 * i + 1] = pair.y * scale;
    }
  }

  /// NaN is ignored, so that it changes only its own code.
  [[nodiscard]] __device__ float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    return largest;
  }

  [[nodiscard]] __device__ int finite_count() const {
    int count = 0;
#pragma unroll
    for (const float value : values) count += is_finite(value) ? 1 : 0;
    return count;
  }

  [[nodiscard]] __device__ float dot(const Fp32x8& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  __device__ void add(float factor, const Fp32x8& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = fmaf(factor, other.values[i], values[i]);
  }

  [[nodiscard]] __device__ uint4 packed(DType dtype, float factor) const {
    const auto pair = [&](int i) { return pack_as(dtype, values[i] * factor, values[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  [[nodiscard]] __device__ uint4 as_bf16() const {
    const auto pair = [&](int i) { return bf16_code(values[i]) | uint32_t{bf16_code(values[i + 1])} << 16; };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  [[nodiscard]] __device__ uint2 as_fp8(float scale, DType fp8) const {
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i / 4] |= uint32_t{fp8_code(values[i] / scale, fp8)} << i % 4 * 8;
    return {words[0], words[1]};
  }
};

}  // namespace turnout::gpu
