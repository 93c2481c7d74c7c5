#include "dequantized.h"

namespace turnout::test {
namespace {

using CpuDequantize = OnEachCpuKernel;

TEST_P(CpuDequantize, GivesTheNearestValues) {
  expect_nearest_values([](const Weight& weight, const Buffer& out) {
    const WeightData& data = Access::data(weight);
    for (int row = 0; row < data.experts * data.rows; ++row) {
      instructions_of(GetParam())
          .dequantize_row(data, row / data.rows, row % data.rows, out.view().dtype,
                          out.address(int64_t{row} * data.columns));
    }
  });
}

TURNOUT_ON_EACH_CPU_KERNEL(CpuDequantize);

}  // namespace
}  // namespace turnout::test
