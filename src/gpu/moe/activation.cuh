// The activations on the special function units. Their error, near 1e-6, is far below a 16-bit rounding.
#pragma once

#include "base/activation.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

class FastActivation {
 public:
  FastActivation() = default;
  explicit FastActivation(const ActivationData& data)
      : kind_(data.kind),
        limit_(data.limit),
        alpha_(data.alpha),
        slope_(minus_log2_e * data.alpha),
        up_offset_(data.kind == Activation::swiglu_oai ? 1.0F : 0.0F) {}

  /// SiLU and `swiglu_oai`: the ones worth an epilogue of their own.
  [[nodiscard]] __device__ bool is_swish() const {
    return kind_ == Activation::silu || kind_ == Activation::swiglu_oai;
  }

  static __device__ float silu(float value) { return value * sigmoid(value); }

  [[nodiscard]] __device__ float gated_swish(float gate, float up) const { return swish(gate) * clamped(up); }

  [[nodiscard]] __device__ float ungated(float value) const {
    if (is_swish()) return swish(value);
    if (kind_ == Activation::swiglu_step) return min_nan(silu(value), limit_);
    if (kind_ == Activation::situ) return soft_capped(value, alpha_) * sigmoid(value);
    const float g = min_nan(value, limit_);
    if (kind_ == Activation::relu2) return max_nan(g, 0.0F) * g;
    if (kind_ == Activation::gelu) return g * normcdff(g);
    return g * fast_reciprocal(1.0F + fast_exp2(-2.3022081981F * g * (1.0F + 0.044715F * g * g)));
  }

  /// What multiplies `ungated(gate)`.
  [[nodiscard]] __device__ float up_factor(float up) const {
    return kind_ == Activation::situ ? soft_capped(up, limit_) : clamped(up);
  }

 private:
  static constexpr float minus_log2_e = -1.4426950409F;

  static __device__ float sigmoid(float value) {
    return fast_reciprocal(1.0F + fast_exp2(minus_log2_e * value));
  }

  /// Near 0 the exponential's form cancels, so the series of tanh(x) / x takes over. An infinite cap takes
  /// that.
  static __device__ float soft_capped(float value, float cap) {
    const float x = value * fast_reciprocal(cap);
    const float square = x * x;
    const float series = fmaf(fmaf(fmaf(-17.0F / 315, square, 2.0F / 15), square, -1.0F / 3), square, 1.0F);
    return square < 0.0625F ? value * series : cap * (2.0F * sigmoid(x + x) - 1.0F);
  }

  [[nodiscard]] __device__ float clamped(float up) const {
    return max_nan(min_nan(up, limit_), -limit_) + up_offset_;
  }

  [[nodiscard]] __device__ float swish(float value) const {
    const float g = min_nan(value, limit_);
    return g * fast_reciprocal(1.0F + fast_exp2(slope_ * g));
  }

  Activation kind_;
  float limit_;
  float alpha_;
  float slope_;
  float up_offset_;
};

}  // namespace turnout::gpu
