// What every kernel that dequantises must give.
#pragma once

#include <cmath>

#include "layer.h"
#include "ops/access.h"

namespace turnout::test {

inline double nearest(double value, DType dtype) {
  if (dtype == DType::fp32 || value == 0) return static_cast<float>(value);
  const int place = dtype == DType::bf16 ? std::ilogb(value) - 7 : std::max(std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -place)), place);
}

/// Of `run(weight, out)`, for each packed format and each dtype.
template <class Run>
void expect_nearest_values(Run run) {
  const auto check = [&](const Weight& weight, const char* name) {
    const WeightData& data = Access::data(weight);
    for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
      const Buffer out(dtype, {data.experts, data.rows, data.columns});
      run(weight, out);
      for (int i = 0; i < out.size(); ++i) {
        const int row = i / data.columns;
        const auto exact = data.value<double>(row / data.rows, row % data.rows, i % data.columns);
        ASSERT_EQ(out.get(i), nearest(exact, dtype)) << name << ", element " << i << ", dtype " << int(dtype);
      }
    }
  };
  Random random;
  for (const Storage storage : all_storages()) {
    for (const int gap : {0, 1}) {
      const Weight weight =
          random.weight(storage, {.experts = 2, .row_gap = gap}, 5, 256 + size_multiple(storage), true);
      if (weight.format() != Format::dense) check(weight, name_of(storage));
    }
  }
  const Buffer codes = Buffer::of(DType::e4m3, {1, 32, 32}, std::vector<double>(1024, 3));
  const Buffer scales(DType::fp32, {1, 32, 1});
  for (int i = 0; i < 32; ++i)
    scales.set(i, (i % 4 < 2 ? 1 : -1) * (1.5 + (i + 0.5) * (i < 16 ? 0x1p-7 : 0x1p-10)) / 1.5);
  check(Weight::fp8(codes.view(), scales.view(), 1, 32), "products that fp32 rounds to a tie");
}

}  // namespace turnout::test
