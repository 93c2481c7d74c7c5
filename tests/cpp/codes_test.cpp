// The scalar codes against their definitions.
#include "formats/codes.h"

#include <gtest/gtest.h>

#include <array>

#include "base/calls/route.h"

namespace turnout {
namespace {

/// A sign, an exponent and a mantissa, as IEEE 754 reads a finite one.
double by_definition(uint32_t code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const auto exponent = static_cast<int>(code >> mantissa_bits & ((1U << exponent_bits) - 1));
  const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

/// Each finite code, of either sign, has its value and is the code of that value. The floats on either side
/// of a midpoint go to the nearer code, and the midpoint to the even one.
template <class Code>
void expect_format(float (*value)(uint32_t), Code (*code_of)(float), int exponent_bits, int mantissa_bits,
                   uint32_t largest) {
  for (const uint32_t sign : {0U, 1U << (exponent_bits + mantissa_bits)}) {
    for (uint32_t code = sign; code <= (sign | largest); ++code) {
      ASSERT_EQ(value(code), by_definition(code, exponent_bits, mantissa_bits)) << code;
      ASSERT_EQ(code_of(value(code)), code);
      if (code == (sign | largest)) break;
      const auto middle = static_cast<float>((double{value(code)} + value(code + 1)) / 2);
      ASSERT_EQ(code_of(std::nextafter(middle, value(code))), code);
      ASSERT_EQ(code_of(std::nextafter(middle, value(code + 1))), code + 1);
      ASSERT_EQ(code_of(middle), code + code % 2);
    }
  }
  EXPECT_TRUE(std::isnan(value(code_of(NAN))));
  EXPECT_TRUE(std::isnan(value(code_of(float_from_bits(infinity_bits + 1)))));
}

TEST(Codes, Bf16) {
  expect_format(bf16_value, bf16_code, 8, 7, 0x7F7F);
  EXPECT_EQ(bf16_value(bf16_code(-3.4e38F)), -INFINITY);
}

TEST(Codes, Fp16) {
  expect_format(fp16_value, fp16_code, 5, 10, 0x7BFF);
  EXPECT_EQ(fp16_value(fp16_code(65519.0F)), 65504.0F);
  EXPECT_EQ(fp16_value(fp16_code(65520.0F)), INFINITY);
  EXPECT_EQ(fp16_value(fp16_code(-INFINITY)), -INFINITY);
  for (uint32_t code = 0x7C01; code < 0x8000; ++code) ASSERT_TRUE(std::isnan(fp16_value(code))) << code;
}

TEST(Codes, E4m3SaturatesAndHasTwoNans) {
  expect_format(e4m3_value, e4m3_code, 4, 3, 0x7E);
  EXPECT_EQ(e4m3_value(e4m3_code(1000.0F)), 448.0F);
  EXPECT_EQ(e4m3_value(e4m3_code(-INFINITY)), -448.0F);
  EXPECT_TRUE(std::isnan(e4m3_value(0x7F)));
  EXPECT_TRUE(std::isnan(e4m3_value(0xFF)));
}

TEST(Codes, E2m1) {
  constexpr std::array magnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (uint32_t code = 0; code < 8; ++code) {
    EXPECT_EQ(bits_of(e2m1_value(code)), bits_of(magnitudes.at(code)));
    EXPECT_EQ(bits_of(e2m1_value(code + 8)), bits_of(-magnitudes.at(code)));
  }
}

TEST(Codes, E8m0) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(e8m0_value(code), std::ldexp(1.0, code - 127));
  EXPECT_TRUE(std::isnan(e8m0_value(255)));
}

TEST(Codes, AnFp8InputScaleMapsTheLargestTo448AndIsNeverZero) {
  EXPECT_EQ(fp8_input_scale(896.0F), 2.0F);
  EXPECT_GT(fp8_input_scale(0.0F), 0.0F);
}

TEST(Codes, RankKeysOrderFloatsWithNanLast) {
  const std::array rising{NAN, -INFINITY, -2.0F, -1e-45F, 0.0F, 1e-45F, 2.0F, INFINITY};
  EXPECT_GT(rank_key(NAN), 0U);
  for (size_t i = 1; i < rising.size(); ++i)
    EXPECT_LT(rank_key(rising.at(i - 1)), rank_key(rising.at(i))) << i;
  EXPECT_EQ(rank_key(-0.0F), rank_key(0.0F));
}

TEST(Codes, RankKeysOf16BitValuesLeaveRoomForAnExpertsNumber) {
  for (uint32_t code = 0; code <= 0xFFFFU; ++code) {
    ASSERT_EQ(rank_key(bf16_value(code)) % max_experts, 0U) << code;
    ASSERT_EQ(rank_key(fp16_value(code)) % max_experts, 0U) << code;
  }
}

}  // namespace
}  // namespace turnout
