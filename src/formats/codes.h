// Scalar conversions between fp32 and the small floats, as their specifications give them. A code is a
// value's bit pattern.
#pragma once

#include <cmath>
#include <cstring>

#include "base/base.h"
#include "turnout/tensor.h"

namespace turnout {

TURNOUT_HOST_DEVICE inline float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TURNOUT_HOST_DEVICE inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline constexpr uint32_t nan_bits = 0x7FC00000U;
inline constexpr uint32_t infinity_bits = 0x7F800000U;
inline constexpr float e4m3_max = 448.0F;
inline constexpr float e4m3fnuz_max = 240.0F;

TURNOUT_HOST_DEVICE constexpr bool is_fp8(DType dtype) {
  return dtype == DType::e4m3 || dtype == DType::e4m3fnuz;
}

TURNOUT_HOST_DEVICE inline bool is_finite(float value) { return fabsf(value) < INFINITY; }

/// Shifts a small float's exponent and mantissa into fp32's fields, and corrects the bias. Subnormal codes
/// are converted as integers, so that this stays right where fp32 subnormals are flushed.
template <int MantissaBits, int Bias>
TURNOUT_HOST_DEVICE inline float small_float_magnitude(uint32_t magnitude) {
  if (magnitude < (1U << MantissaBits)) {
    return static_cast<float>(magnitude) * float_from_bits(uint32_t{128 - Bias - MantissaBits} << 23);
  }
  return float_from_bits((magnitude << (23 - MantissaBits)) + (uint32_t{127 - Bias} << 23));
}

TURNOUT_HOST_DEVICE inline float with_sign(float magnitude, uint32_t sign) {
  return float_from_bits(bits_of(magnitude) | sign << 31);
}

TURNOUT_HOST_DEVICE inline float bf16_value(uint32_t code) { return float_from_bits(code << 16); }

TURNOUT_HOST_DEVICE inline float fp16_value(uint32_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  return with_sign(magnitude >= 0x7C00U ? float_from_bits(infinity_bits | magnitude << 13)
                                        : small_float_magnitude<10, 15>(magnitude),
                   code >> 15);
}

TURNOUT_HOST_DEVICE inline float e4m3_value(uint32_t code) {
  const uint32_t magnitude = code & 0x7FU;
  return with_sign(magnitude == 0x7FU ? float_from_bits(nan_bits) : small_float_magnitude<3, 7>(magnitude),
                   code >> 7);
}

/// Half of e4m3's value, but the largest codes are numbers, and the only NaN takes the place of -0.
TURNOUT_HOST_DEVICE inline float e4m3fnuz_value(uint32_t code) {
  if (code == 0x80U) return float_from_bits(nan_bits);
  return with_sign(small_float_magnitude<3, 8>(code & 0x7FU), code >> 7);
}

TURNOUT_HOST_DEVICE inline float fp8_value(uint32_t code, DType fp8) {
  return fp8 == DType::e4m3fnuz ? e4m3fnuz_value(code) : e4m3_value(code);
}

TURNOUT_HOST_DEVICE inline float e2m1_value(uint32_t code) {
  return with_sign(small_float_magnitude<1, 1>(code & 7U), code >> 3);
}

TURNOUT_HOST_DEVICE inline float e8m0_value(uint32_t code) {
  if (code == 255) return float_from_bits(nan_bits);
  return float_from_bits(code == 0 ? 0x00400000U : code << 23);
}

/// Element `index` of an array of any dtype that a scale may have. e4m3fnuz is not one: see `fp8_value`.
TURNOUT_HOST_DEVICE inline float load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::bf16:
      return bf16_value(static_cast<const uint16_t*>(data)[index]);
    case DType::fp16:
      return fp16_value(static_cast<const uint16_t*>(data)[index]);
    case DType::e4m3:
      return e4m3_value(static_cast<const uint8_t*>(data)[index]);
    case DType::e8m0:
      return e8m0_value(static_cast<const uint8_t*>(data)[index]);
    default:
      return static_cast<const float*>(data)[index];
  }
}

/// The nearest magnitude code, ties to even, of a small float. The caller has dealt with overflow and NaN.
template <int MantissaBits, int Bias>
TURNOUT_HOST_DEVICE inline uint32_t nearest_magnitude_code(float magnitude) {
  if (magnitude < float_from_bits(uint32_t{128 - Bias} << 23)) {
    return static_cast<uint32_t>(
        rintf(magnitude * float_from_bits(uint32_t{126 + Bias + MantissaBits} << 23)));
  }
  constexpr int dropped = 23 - MantissaBits;
  const uint32_t bits = bits_of(magnitude) - (uint32_t{127 - Bias} << 23);
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U)) >> dropped;
}

TURNOUT_HOST_DEVICE inline uint16_t bf16_code(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFU) > infinity_bits) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

TURNOUT_HOST_DEVICE inline uint16_t fp16_code(float value) {
  if ((bits_of(value) & 0x7FFFFFFFU) > infinity_bits) return 0x7E00;
  const float magnitude = fabsf(value);
  const uint32_t code = magnitude >= 65520.0F ? 0x7C00U : nearest_magnitude_code<10, 15>(magnitude);
  return static_cast<uint16_t>(code | bits_of(value) >> 31 << 15);
}

/// Saturates at 448.
TURNOUT_HOST_DEVICE inline uint8_t e4m3_code(float value) {
  if ((bits_of(value) & 0x7FFFFFFFU) > infinity_bits) return 0x7F;
  return static_cast<uint8_t>(nearest_magnitude_code<3, 7>(fminf(fabsf(value), e4m3_max)) |
                              bits_of(value) >> 31 << 7);
}

/// Saturates at 240.
TURNOUT_HOST_DEVICE inline uint8_t e4m3fnuz_code(float value) {
  if ((bits_of(value) & 0x7FFFFFFFU) > infinity_bits) return 0x80;
  const uint32_t magnitude = nearest_magnitude_code<3, 8>(fminf(fabsf(value), e4m3fnuz_max));
  return static_cast<uint8_t>(magnitude == 0 ? 0 : magnitude | bits_of(value) >> 31 << 7);
}

TURNOUT_HOST_DEVICE inline uint8_t fp8_code(float value, DType fp8) {
  return fp8 == DType::e4m3fnuz ? e4m3fnuz_code(value) : e4m3_code(value);
}

/// The code of `value` in bf16 or fp16.
TURNOUT_HOST_DEVICE inline uint16_t half_code(float value, DType dtype) {
  return dtype == DType::bf16 ? bf16_code(value) : fp16_code(value);
}

/// The nearest value of bf16 or fp16.
TURNOUT_HOST_DEVICE inline float rounded_to(DType dtype, float value) {
  return dtype == DType::bf16 ? bf16_value(bf16_code(value)) : fp16_value(fp16_code(value));
}

TURNOUT_HOST_DEVICE inline float nearest_fp8(float value, DType fp8) {
  return fp8_value(fp8_code(value, fp8), fp8);
}

/// Where a dynamic scale puts the largest magnitude. With 224, as in the engines, both types give the same
/// values.
TURNOUT_HOST_DEVICE constexpr float scaled_amax(DType fp8) {
  return fp8 == DType::e4m3fnuz ? e4m3_max / 2 : e4m3_max;
}

/// 8-bit inputs share one dynamic scale per token and this many channels; the last group may be shorter.
inline constexpr int fp8_input_group = 128;

/// An input is stored as fp8_code(value / scale). The lower bound keeps an all-zero group from dividing by
/// zero.
TURNOUT_HOST_DEVICE inline float fp8_input_scale(float amax, DType fp8 = DType::e4m3) {
  return fmaxf(amax, 1e-30F) / scaled_amax(fp8);
}

/// An input is stored as the integer nearest to value / scale, ties to even.
TURNOUT_HOST_DEVICE inline float int8_input_scale(float amax) { return fmaxf(amax, 1e-30F) / 127; }

}  // namespace turnout
