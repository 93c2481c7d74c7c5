// The CPU's `linear`, its input steps and `rms_norm`: their values, and what must not change their bits.
#include <cmath>

#include "ops/linear/internal.h"
#include "ops/norm/internal.h"
#include "paged.h"

namespace turnout::test {
namespace {

/// Sums of a thousand products in fp32.
constexpr double fp32_tolerance = 2e-6;

class CpuLinear : public OnEachCpuKernel {
 protected:
  Weight weight_of(Storage storage, int rows, int columns, int matrices = 1) {
    return random.weight(storage, {.experts = matrices}, rows, columns, false);
  }
  Buffer uniform(DType dtype, const std::vector<int64_t>& shape, const std::vector<int64_t>& strides = {}) {
    return random.fill(Buffer(dtype, shape, strides), -2, 2);
  }

  static Buffer output(DType dtype, const Buffer& x, const Weight& weight) {
    const TensorView& view = x.view();
    if (view.rank == 3) return {dtype, {view.shape[0], view.shape[1], weight.rows()}};
    return {dtype, {view.shape[0], weight.rows()}};
  }
  void product_into(const Buffer& out, const Buffer& x, const Weight& weight, LinearOptions given) const {
    given.kernel = options.kernel;
    linear(x.view(), weight, out.view(), workspace_for(explain_linear(x.view(), weight, given)).view(),
           given);
  }
  [[nodiscard]] Buffer product(const Buffer& x, const Weight& weight, const LinearOptions& given = {}) const {
    Buffer out = output(DType::fp32, x, weight);
    product_into(out, x, weight, given);
    return out;
  }
  static Buffer expected(const Buffer& x, const Weight& weight, const LinearOptions& given = {}) {
    Buffer out = output(DType::fp64, x, weight);
    LinearInputs("linear", x.view(), weight, given).run_reference(out.view());
    return out;
  }
};
TURNOUT_ON_EACH_CPU_KERNEL(CpuLinear);

TEST_P(CpuLinear, EveryFormatAtAnyNumberOfRows) {
  for (const Storage storage : all_storages()) {
    for (const auto& [rows, columns] : {std::pair{3, 1088}, {13, 64 + size_multiple(storage)}, {131, 64}}) {
      const Weight weight = weight_of(storage, rows, columns);
      for (const int tokens : {1, 3, 6}) {
        const Buffer x = uniform(token_dtypes.at(tokens % 2), {tokens, columns});
        EXPECT_TRUE(rows_agree(product(x, weight), expected(x, weight), fp32_tolerance))
            << name_of(storage) << ", " << rows << " x " << columns << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(CpuLinear, EachMatrixOfABatchHasItsOwnInput) {
  for (const Storage storage : {Storage::bf16, Storage::bf16_transposed, Storage::fp8_blocks}) {
    const Weight weight = weight_of(storage, 21, 64, 3);
    for (const int tokens : {1, 66}) {
      const Buffer x = uniform(DType::bf16, {tokens, 3, 64}, {72, int64_t{72} * tokens, 1});
      const Buffer out(DType::bf16, {tokens, 3, 21}, {80, 25, 1});
      product_into(out, x, weight, {});
      EXPECT_TRUE(rows_agree(out, expected(x, weight), cpu_tolerance(DType::bf16))) << name_of(storage);
    }
  }
}

TEST_P(CpuLinear, AddsABiasOfAnyLayoutWhichMayBeOut) {
  for (const auto& [storage, rows, tokens] :
       {std::tuple{Storage::bf16, 45, 66}, {Storage::fp16_transposed, 8203, 1}}) {
    const ThreadCount count(1);  // for the widest tasks
    const Weight weight = weight_of(storage, rows, 8);
    for (const DType dtype : token_dtypes) {
      const Buffer x = uniform(dtype, {tokens, 8});
      for (const Buffer& bias : {uniform(dtype, {rows}), uniform(DType::bf16, {rows}, {3})}) {
        const LinearOptions given{.bias = bias.view()};
        EXPECT_TRUE(rows_agree(product(x, weight, given), expected(x, weight, given), fp32_tolerance));
      }
      for (const Buffer& out : {uniform(dtype, {tokens, rows}), uniform(DType::fp32, {tokens, rows})}) {
        const Buffer sum = expected(x, weight, {.bias = out.view()});
        product_into(out, x, weight, {.bias = out.view()});
        EXPECT_TRUE(rows_agree(out, sum, cpu_tolerance(dtype)));
      }
    }
  }
}

TEST_P(CpuLinear, NormalisesOrGatesItsInput) {
  const Weight weight = weight_of(Storage::bf16, 40, 1048);
  for (const DType dtype : token_dtypes) {
    const Buffer x = uniform(dtype, {3, 1048});
    const Buffer gate_up = uniform(dtype, {3, 2096});
    const LinearOptions normed{
        .norm = Norm{uniform(dtype, {1048}).view(), 0.5F, uniform(dtype, {3, 1048}).view()}};
    const LinearOptions gated{.activation = Activation::silu};
    EXPECT_TRUE(rows_agree(product(x, weight, normed), expected(x, weight, normed), cpu_tolerance(dtype)));
    EXPECT_TRUE(
        rows_agree(product(gate_up, weight, gated), expected(gate_up, weight, gated), cpu_tolerance(dtype)));
  }
}

TEST_P(CpuLinear, BitsFollowNeitherTheBatchNorTheThreadCount) {
  for (const Storage storage :
       {Storage::bf16, Storage::bf16_transposed, Storage::mxfp4, Storage::fp8_blocks}) {
    const Weight weight = weight_of(storage, 69, 1088);
    const Buffer x = uniform(DType::bf16, {67, 1088});
    const Buffer whole = product(x, weight);
    for (const auto& [tokens, threads] : {std::pair{1, 2}, {2, 1}, {4, 3}, {5, 1}, {67, 8}}) {
      const ThreadCount count(threads);
      EXPECT_TRUE(
          rows_agree(product(x.rows(67 - tokens, tokens), weight), whole.rows(67 - tokens, tokens), 0))
          << name_of(storage) << ", " << tokens << " tokens, " << threads << " threads";
    }
  }
}

TEST_P(CpuLinear, RmsNormInPlaceAndAtTheEndsOfTheRange) {
  for (const auto& [dtype, size] :
       {std::pair{DType::bf16, 1.0}, {DType::bf16, 1e30}, {DType::bf16, 1e-30}, {DType::fp16, 3e4}}) {
    for (const int columns : {8, 512, 1048}) {
      const Buffer x = random.fill(Buffer(dtype, {1, columns}), -size, size);
      const Buffer residual = random.fill(Buffer(dtype, {1, columns}), -size, size);
      const Buffer weights = uniform(dtype, {columns});
      const Buffer sum(dtype, {1, columns});
      double squares = 0;
      for (int i = 0; i < columns; ++i) {
        sum.set(i, x.get(i) + residual.get(i));
        squares += sum.get(i) * sum.get(i);
      }
      const Buffer normed(DType::fp64, {1, columns});
      for (int i = 0; i < columns; ++i)
        normed.set(i, sum.get(i) * weights.get(i) / std::sqrt(squares / columns));

      const Norm norm{weights.view(), 0, residual.view(), residual.view()};
      instructions_of(options.kernel)
          .rms_norm(norm_call({"rms_norm", "x", x.view()}, norm, "weight", {"out", x.view()}), 0);
      EXPECT_TRUE(rows_agree(residual, sum, 0)) << size << ", " << columns << " columns";
      EXPECT_TRUE(rows_agree(x, normed, cpu_tolerance(dtype))) << size << ", " << columns << " columns";
    }
  }
}

}  // namespace
}  // namespace turnout::test
