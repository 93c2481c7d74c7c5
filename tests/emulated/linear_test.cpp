// The HIP code of `linear`, the steps before it and `dequantize`, against the reference.
#include "../cpp/dequantized.h"
#include "../cpp/paged.h"
#include "ops/dequantize/internal.h"
#include "ops/linear/internal.h"

namespace turnout::test {
namespace {

std::vector<int64_t> shape_of(const Buffer& x, const Weight& weight) {
  if (x.view().rank == 2) return {x.view().shape[0], weight.rows()};
  return {x.view().shape[0], weight.experts(), weight.rows()};
}

Buffer run(const Buffer& x, const Weight& weight, DType dtype, const LinearOptions& options = {}) {
  Buffer out(dtype, shape_of(x, weight));
  linear(x.view(), weight, out.view(), workspace_for(explain_linear(x.view(), weight, options)).view(),
         options);
  return out;
}

Buffer expected_of(const Buffer& x, const Weight& weight, const LinearOptions& options = {}) {
  Buffer out(DType::fp64, shape_of(x, weight));
  LinearInputs("reference", x.view(), weight, options).run_reference(out.view());
  return out;
}

bool on_tensor_cores(const Buffer& x, const Weight& weight) {
  return explain_linear(x.view(), weight).description.find("MFMA") != std::string::npos;
}

TEST(EmulatedLinear, EachFormatWithRaggedEdges) {
  Random random;
  int scalar = 0;
  for (const Storage storage : all_storages()) {
    // More stages than waves, the last one partial.
    const int columns = 1024 + std::max(size_multiple(storage), storage == Storage::nvfp4 ? 32 : 0);
    const Weight weight = random.weight(storage, {.experts = 1}, 21, columns, true);
    for (const DType dtype : token_dtypes) {
      const Buffer x = noise(dtype, {dtype == DType::bf16 ? 18 : 3, columns}, 2);
      const LinearOptions options{.bias = random.fill(Buffer(dtype, {21}), -1, 1).view()};
      EXPECT_TRUE(rows_agree(run(x, weight, DType::fp32, options), expected_of(x, weight, options), 2e-6))
          << name_of(storage) << " with dtype " << int(dtype);
      scalar += on_tensor_cores(x, weight) ? 0 : 1;
    }
  }
  EXPECT_EQ(scalar, 12) << "fp32, transposed, scattered, and dense in the other dtype";
}

TEST(EmulatedLinear, SeveralMatricesWithAndWithoutAlignedRows) {
  Random random;
  for (const Storage storage : {Storage::bf16, Storage::nvfp4, Storage::int4_zeros_two_groups}) {
    for (const int gap : {16, 1}) {
      const Weight weight = random.weight(storage, {.experts = 3, .row_gap = gap}, 18, 64, true);
      const Buffer x = noise(DType::bf16, {2, 3, 64}, 2);
      EXPECT_EQ(on_tensor_cores(x, weight), gap == 16);
      EXPECT_TRUE(rows_agree(run(x, weight, DType::bf16), expected_of(x, weight), 0x1p-8))
          << name_of(storage) << gap;
    }
  }
}

TEST(EmulatedLinear, Mxfp4ScalesTooLargeToFold) {
  Random random;
  const Buffer codes = random.fill(Buffer(DType::uint8, {1, 16, 32}), 0, 256);
  const Buffer scales = random.fill(Buffer(DType::uint8, {1, 16, 2}), 124, 132);
  const Weight weight = Weight::mxfp4(codes.view(), scales.view());
  const Buffer x = noise(DType::bf16, {2, 64}, 2);
  EXPECT_TRUE(rows_agree(run(x, weight, DType::fp32), expected_of(x, weight), 2e-6));
}

TEST(EmulatedLinear, ATokenKeepsItsBitsBesideAnyOthers) {
  Random random;
  const Weight weight = random.weight(Storage::fp8_blocks, {.experts = 1}, 16, 672, false);
  const Buffer x = noise(DType::bf16, {20, 672}, 2);
  x.set(19 * 672, NAN);
  const Buffer alone = run(x.rows(18, 1), weight, DType::fp32);
  EXPECT_TRUE(rows_agree(alone, expected_of(x.rows(18, 1), weight), 2e-6));
  EXPECT_TRUE(same_bytes(run(x, weight, DType::fp32).rows(18, 1), alone));
}

TEST(EmulatedLinear, SiluMulFirstAndAnOutputThatIsTheBias) {
  Random random;
  const Weight weight = random.weight(Storage::fp8_rows, {.experts = 1}, 16, 2080, false);
  for (const DType dtype : token_dtypes) {
    const Buffer x = noise(dtype, {3, 2 * 2080}, 6);
    x.set(5, -300);
    const Buffer out = noise(dtype, {3, 16}, 1);
    const LinearOptions options{.bias = out.view(), .activation = Activation::silu};
    const Buffer expected = expected_of(x, weight, options);
    linear(x.view(), weight, out.view(), workspace_for(explain_linear(x.view(), weight, options)).view(),
           options);
    EXPECT_TRUE(rows_agree(out, expected, 2 * cpu_tolerance(dtype)));
  }
}

TEST(EmulatedNorm, RowsWithinAndPastTheRegistersAlsoInPlace) {
  for (const int columns : {8, 2056, 8208}) {
    for (const bool adds : {false, true}) {
      const DType dtype = token_dtypes[(columns / 8 + (adds ? 1 : 0)) % 2];
      const Buffer x = noise(dtype, {2, columns}, 2);
      const Buffer residual = noise(dtype, {2, columns}, 3, 2);
      const Buffer weight = noise(dtype, {columns}, 2, 3);
      const Buffer sums(dtype, {2, columns});
      const Buffer expected(DType::fp64, {2, columns});
      std::array<double, 2> squares{};
      for (int i = 0; i < 2 * columns; ++i) {
        sums.set(i, x.get(i) + (adds ? residual.get(i) : 0));
        squares[i / columns] += sums.get(i) * sums.get(i);
      }
      for (int i = 0; i < 2 * columns; ++i)
        expected.set(
            i, sums.get(i) * weight.get(i % columns) / std::sqrt(squares[i / columns] / columns + 0.25));
      Norm norm{weight.view(), 0.25};
      if (adds) norm.residual = norm.summed = residual.view();
      rms_norm(x.view(), norm, x.view());
      EXPECT_TRUE(rows_agree(x, expected, cpu_tolerance(dtype))) << columns;
      EXPECT_EQ(same_bytes(residual, sums), adds) << columns;
    }
  }
}

TEST(EmulatedDequantize, GivesTheNearestValues) {
  expect_nearest_values([](const Weight& weight, const Buffer& out) { dequantize(weight, out.view()); });
}

}  // namespace
}  // namespace turnout::test
