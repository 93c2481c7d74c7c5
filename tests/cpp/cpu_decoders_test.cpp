// Every code of every format through each instruction set's own GEMM, where no later rounding hides a
// fault, and its activations against float64.
#include <functional>

#include "layer.h"
#include "ops/access.h"

namespace turnout::test {
namespace {

using CpuDecoders = OnEachCpuKernel;
TURNOUT_ON_EACH_CPU_KERNEL(CpuDecoders);

/// Multiplies by `input` at one column and 0 at the others, which must hold finite weights wherever this one
/// does. Each sum must be the weight's value times `input`, exactly.
void expect_column(const std::string& kernel, const Weight& weight, int column, float input) {
  const cpu::InstructionSet& instructions = instructions_of(kernel);
  const WeightData& data = Access::data(weight);
  std::vector<float> one_hot(cpu::block_columns);
  one_hot.at(instructions.position(data.format, column)) = input;
  const std::vector<const float*> inputs(5, one_hot.data());
  const int64_t stride = round_up(data.rows, cpu::acc_row_multiple);
  for (const int tokens : {1, 5}) {
    std::vector<float> acc(tokens * stride, 1.0F);
    instructions.gemm({&data, 0, 0, data.rows, inputs.data(), tokens, acc.data(), stride});
    for (int row = 0; row < data.rows; ++row) {
      const auto expected = static_cast<float>(data.value<double>(0, row, column) * input);
      const float sum = acc[(tokens - 1) * stride + row];
      ASSERT_TRUE(sum == expected || (std::isnan(sum) && std::isnan(expected)))
          << sum << " for " << expected << " at row " << row << ", column " << column << ", " << tokens
          << " tokens";
    }
  }
}

/// [1, rows, width] bytes, each given by its row and place.
Buffer bytes_of(DType dtype, int rows, int width, const std::function<int(int, int)>& byte) {
  Buffer buffer(dtype, {1, rows, width / size_of(dtype)});
  uint8_t* bytes = buffer.address(0);
  for (int i = 0; i < rows * width; ++i) bytes[i] = static_cast<uint8_t>(byte(i / width, i % width));
  return buffer;
}

/// Over 16 rows, each column takes every nibble, and no two columns take them alike.
int nibble_pairs(int row, int place) {
  const auto nibble = [row](int column) { return (row * (column < 16 ? 1 : 3) + column) % 16; };
  return nibble(2 * place) | nibble(2 * place + 1) << 4;
}

TEST_P(CpuDecoders, EveryBf16AndFp16Code) {
  for (const DType dtype : token_dtypes) {
    for (const bool transposed : {false, true}) {
      const Buffer values(dtype, {1, 65536, 32}, {0, transposed ? 1 : 32, transposed ? 65536 : 1});
      std::memset(values.address(0), 0, values.size() * 2);
      for (int64_t row = 0; row < 65536; ++row) {
        const auto code = static_cast<uint16_t>(row);
        std::memcpy(values.address(row * 32 + 21), &code, sizeof code);
      }
      expect_column(options.kernel, Weight::dense(values.view()), 21, 1);
    }
  }
}

/// An integer GEMM with 32 equal inputs, whose code is then 127 or -127. Each sum must be the row's,
/// exactly.
void expect_integer_sums(const cpu::NarrowGemm& integers, const Weight& weight, float input) {
  const WeightData& data = Access::data(weight);
  alignas(cpu::cache_line) std::array<float, cpu::superblock_floats> packed{};
  packed.fill(input);
  integers.quantize(data.format, packed.data(), cpu::block_columns);
  const float* inputs = packed.data();
  std::vector<float> acc(round_up(data.rows, cpu::acc_row_multiple));
  integers.run({&data, 0, 0, data.rows, &inputs, 1, acc.data(), 0});
  for (int row = 0; row < data.rows; ++row) {
    const auto expected = static_cast<float>(data.value<double>(0, row, 0) * cpu::block_columns * input);
    ASSERT_TRUE(acc[row] == expected || (std::isnan(acc[row]) && std::isnan(expected)))
        << acc[row] << " for " << expected << " at row " << row;
  }
}

TEST_P(CpuDecoders, TheLargestIntegerSumsOfEveryCodeUnderEveryScale) {
  const cpu::NarrowGemm* integers = instructions_of(options.kernel).integer_gemm;
  if (integers == nullptr) GTEST_SKIP() << "this kernel multiplies int8 inputs in fp32";
  const auto one_code = [](int row, int) { return row % 16 * 0x11; };
  const Buffer blocks = bytes_of(DType::uint8, 4096, 16, one_code);
  const Buffer scales = bytes_of(DType::uint8, 4096, 1, [](int row, int) { return row / 16; });
  const Buffer packed = bytes_of(DType::int32, 16, 16, one_code);
  const Buffer halves = Buffer::of(DType::bf16, {1, 16, 1}, std::vector(16, -0.5));
  for (const float input : {127.0F / 256, -127.0F / 256}) {
    expect_integer_sums(*integers, Weight::mxfp4(blocks.view(), scales.view()), input);
    expect_integer_sums(*integers, Weight::int4(packed.view(), halves.view()), input);
  }
}

TEST_P(CpuDecoders, EveryMxfp4CodeUnderEveryScale) {
  const Buffer blocks = bytes_of(DType::uint8, 4096, 16, nibble_pairs);
  const Buffer scales = bytes_of(DType::uint8, 4096, 1, [](int row, int) { return row / 16; });
  for (int column = 0; column < 32; ++column) {
    // 6 * 2^127 is more than fp32 holds, but an eighth of it is not.
    expect_column(options.kernel, Weight::mxfp4(blocks.view(), scales.view()), column, 0.125F);
  }
}

TEST_P(CpuDecoders, EveryNvfp4CodeUnderEveryScale) {
  const Buffer blocks = bytes_of(DType::uint8, 4096, 16, nibble_pairs);
  const Buffer global = Buffer::of(DType::fp32, {1, 2}, {0.5, 4});
  for (int column = 0; column < 32; ++column) {
    const Buffer scales = bytes_of(
        DType::e4m3, 4096, 2, [&](int row, int place) { return place == column / 16 ? row / 16 : 0x38; });
    expect_column(options.kernel, Weight::nvfp4(blocks.view(), scales.view(), global.view()), column, 1);
  }
}

TEST_P(CpuDecoders, EveryInt4Code) {
  const Buffer packed = bytes_of(DType::int32, 16, 16, nibble_pairs);
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
    const Buffer scales = random.fill(Buffer(dtype, {1, 16, 1}), -3, 3);
    for (int column = 0; column < 32; ++column) {
      expect_column(options.kernel, Weight::int4(packed.view(), scales.view()), column, 1);
    }
  }
}

TEST_P(CpuDecoders, EveryFp8CodeUnderEveryE8m0Scale) {
  const Buffer scales = bytes_of(DType::e8m0, 256, 1, [](int row, int) { return row; });
  const Buffer values =
      bytes_of(DType::e4m3, 65536, 32, [](int row, int place) { return place == 21 ? row : 0; });
  expect_column(options.kernel, Weight::fp8(values.view(), scales.view(), 256, 32), 21, 0.125F);
}

TEST_P(CpuDecoders, ActivationsHoldFromZeroToOverflow) {
  std::vector<float> gates{0, NAN, 1e15F, -1e15F, 1e-20F, -1e-20F, 200, -200};
  for (int i = 0; gates.size() < 2048; ++i) gates.push_back(static_cast<float>(i - 1020) / 10.3F);
  for (const Activation kind : activations) {
    const ActivationData activation{kind, INFINITY, kind == Activation::swiglu_oai ? 1.702F : 1.0F};
    std::vector<float> results(gates.size(), -0.75F);
    instructions_of(options.kernel).activate(activation, gates.data(), results.data(), 2048);
    for (size_t i = 0; i < gates.size(); ++i) {
      const auto expected = activation.gated<double>(gates[i], -0.75);
      if (std::isnan(expected)) {
        EXPECT_TRUE(std::isnan(results[i]));
      } else {
        // Far down the negative tail, rounding exp's argument to fp32 is what limits the accuracy.
        EXPECT_NEAR(results[i], expected, std::fabs(expected) * (gates[i] < -2 ? 3e-5 : 1e-6) + 1e-35)
            << gates[i];
      }
    }
  }
}

}  // namespace
}  // namespace turnout::test
