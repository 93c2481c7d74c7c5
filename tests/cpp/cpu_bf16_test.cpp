// The CPU's bf16 GEMMs, through `moe` and `linear`. The generic kernel must pass the same tests.
#include <cmath>

#include "ops/linear/internal.h"
#include "paged.h"

namespace turnout::test {
namespace {

/// Sums of a thousand products in fp32.
constexpr double fp32_tolerance = 2e-6;
/// The intermediate is rounded too.
constexpr double moe_tolerance = 6e-3;

class CpuBf16 : public OnEachCpuKernel {
 protected:
  Buffer uniform(const std::vector<int64_t>& shape, double size) {
    return random.fill(Buffer(DType::bf16, shape), -size, size);
  }
  [[nodiscard]] Buffer product(const Buffer& x, const Weight& weight) const {
    const LinearOptions given{.kernel = options.kernel};
    Buffer out(DType::fp32, {x.view().shape[0], weight.rows()});
    linear(x.view(), weight, out.view(), workspace_for(explain_linear(x.view(), weight, given)).view(),
           given);
    return out;
  }
  static Buffer expected(const Buffer& x, const Weight& weight) {
    Buffer out(DType::fp64, {x.view().shape[0], weight.rows()});
    LinearInputs("linear", x.view(), weight, {}).run_reference(out.view());
    return out;
  }
};
INSTANTIATE_TEST_SUITE_P(, CpuBf16, testing::Values("amx", "avx512_bf16", "generic"),
                         [](const auto& kernel) { return kernel.param; });

TEST_P(CpuBf16, ATokensSumsAreTheSameInEveryBatch) {
  for (const auto& [rows, columns] : {std::pair{1, 8}, {13, 88}, {69, 1064}, {16, 4136}, {300, 64}}) {
    const Weight weight =
        random.weight(Storage::bf16, {.experts = 1, .row_gap = rows % 4}, rows, columns, false);
    const Buffer x = uniform({67, columns}, 2);
    const Buffer whole = product(x, weight);
    EXPECT_TRUE(rows_agree(whole, expected(x, weight), fp32_tolerance)) << rows << " x " << columns;
    for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 25, 40}) {
      const ThreadCount count(tokens % 3 + 1);
      EXPECT_TRUE(
          rows_agree(product(x.rows(67 - tokens, tokens), weight), whole.rows(67 - tokens, tokens), 0))
          << rows << " x " << columns << ", " << tokens << " tokens";
    }
  }
}

TEST_P(CpuBf16, SubnormalsCount) {
  // The sizes of the weights and of x: either is subnormal, in whole or in part, or their products are.
  for (const auto& [weight_size, x_size] : {std::pair{0x1p-127, 0x1p100},
                                            {0x1p-123, 0x1p100},
                                            {0x1p100, 0x1p-127},
                                            {0x1p100, 0x1p-123},
                                            {0x1p-62, 0x1p-63}}) {
    const Buffer values = uniform({1, 11, 200}, weight_size);
    for (int column = 0; column < 200; ++column) values.set(3 * 200 + column, 0);
    const Weight weight = Weight::dense(values.view());
    const Buffer x = uniform({9, 200}, x_size);
    const Buffer whole = product(x, weight);
    EXPECT_TRUE(rows_agree(whole, expected(x, weight), 1e-5)) << weight_size << " by " << x_size;
    EXPECT_TRUE(rows_agree(product(x.rows(7, 2), weight), whole.rows(7, 2), 0));
  }
}

TEST_P(CpuBf16, EveryGateLayoutAndSizeOfSlotTile) {
  for (const GateLayout layout : gate_layouts) {
    LayerSpec spec{.experts = 6, .hidden = 168, .intermediate = 136};
    spec.options.gate_layout = layout;
    const Experts experts = random.experts(spec);
    const Batch batch = random.batch_with_counts(experts, {1, 6, 0, 7, 70, 200});
    const Buffer whole = run(experts, batch);
    EXPECT_TRUE(rows_agree(whole, run_reference(experts, batch), moe_tolerance));
    for (const int tokens : {1, 20})
      EXPECT_TRUE(rows_agree(run(experts, batch.rows(5, tokens)), whole.rows(5, tokens), 0));
  }
}

TEST_P(CpuBf16, ASubnormalIntermediateCounts) {
  const Buffer up = uniform({1, 128, 128}, 0x1p-64);
  const Buffer down = uniform({1, 128, 128}, 0x1p100);
  const Experts experts(Weight::dense(up.view()), Weight::dense(down.view()),
                        {.gate_layout = GateLayout::none});
  const Batch batch = random.batch(experts, 9, 1);
  random.fill(batch.x, -0x1p-62, 0x1p-62);
  EXPECT_TRUE(rows_agree(run(experts, batch), run_reference(experts, batch), moe_tolerance));
}

}  // namespace
}  // namespace turnout::test
