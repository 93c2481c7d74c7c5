// Quantises inputs to FP8, by the rule of `fp8_input_scale` and `e4m3_code`.
#pragma once

#include <cuda_fp8.h>

#include "formats/codes.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

class alignas(8) Fp8Quantizer {
 public:
  Fp8Quantizer() = default;
  __device__ explicit Fp8Quantizer(float scale) : scale_(scale), inverse_(1.0F / scale) {}

  [[nodiscard]] __device__ uint16_t pair(float first, float second) const {
    return __nv_cvt_float2_to_fp8x2({divided(first), divided(second)}, __NV_SATFINITE, __NV_E4M3);
  }

  /// Quicker, but a tie may round either way.
  [[nodiscard]] __device__ uint16_t pair_by_inverse(float first, float second) const {
    return __nv_cvt_float2_to_fp8x2({first * inverse_, second * inverse_}, __NV_SATFINITE, __NV_E4M3);
  }

  [[nodiscard]] __device__ uint32_t four(float a, float b, float c, float d) const {
    return pair(a, b) | uint32_t{pair(c, d)} << 16;
  }

  /// That of another lane. The whole warp calls this.
  [[nodiscard]] __device__ Fp8Quantizer of_lane(int lane) const {
    Fp8Quantizer other;
    other.scale_ = shuffle(scale_, lane);
    other.inverse_ = shuffle(inverse_, lane);
    return other;
  }

 private:
  /// 16-bit inputs often fall on a tie, which multiplying by the inverse alone would round either way.
  [[nodiscard]] __device__ float divided(float value) const {
    const float quotient = value * inverse_;
    return isinf(quotient) ? quotient : fmaf(fmaf(-quotient, scale_, value), inverse_, quotient);
  }

  float scale_;
  float inverse_;
};

}  // namespace turnout::gpu
