// The float64 reference against values worked out from the formulas, on layers small enough to follow.
#include "layer.h"
#include "ops/access.h"
#include "ops/route/internal.h"

namespace turnout::test {
namespace {

constexpr int size = 8;

/// bf16 [1, rows, 8] with a 1 at `column_of(row)` in each row.
template <class ColumnOf>
Buffer picking(int rows, ColumnOf column_of) {
  std::vector<double> values(size_t{size} * rows);
  for (int row = 0; row < rows; ++row) values[row * size + column_of(row)] = 1;
  return Buffer::of(DType::bf16, {1, rows, size}, values);
}

/// Output 0 of one expert whose gate is x[0], whose up projection is x[1], and whose down is the identity.
double first_output(const ExpertsOptions& options, double g, double u, double gate = 1,
                    bool gate_input = false) {
  const GateLayout layout = options.gate_layout;
  const Buffer gate_up = picking(layout == GateLayout::none ? size : 2 * size, [&](int row) {
    return layout == GateLayout::none ? 1 : layout == GateLayout::interleaved ? row % 2 : row / size;
  });
  const Buffer down = picking(size, [](int row) { return row; });
  const Batch batch{Buffer::of(DType::bf16, {1, size}, {g, u, 0, 0, 0, 0, 0, 0}),
                    Buffer::of(DType::int32, {1, 1}, {0}), Buffer::of(DType::fp32, {1, 1}, {gate})};
  return run_reference({Weight::dense(gate_up.view()), Weight::dense(down.view()), options}, batch,
                       gate_input)
      .get(0);
}

ExpertsOptions with(Activation activation, GateLayout layout = GateLayout::separated) {
  ExpertsOptions options;
  options.activation = activation;
  options.gate_layout = layout;
  return options;
}

TEST(Reference, Activations) {
  for (const GateLayout layout : {GateLayout::separated, GateLayout::interleaved}) {
    EXPECT_NEAR(first_output(with(Activation::silu, layout), 1, 2), 2 * 0.7310585786300049, 1e-15);
    EXPECT_NEAR(first_output(with(Activation::gelu, layout), 1, 2), 2 * 0.8413447460685429, 1e-15);
    EXPECT_NEAR(first_output(with(Activation::gelu_tanh, layout), 1, 2), 2 * 0.8411919906082768, 1e-15);
    EXPECT_NEAR(first_output(with(Activation::swiglu_oai, layout), 1, 2), 3 * 0.8457957659, 1e-7);
    EXPECT_EQ(first_output(with(Activation::swiglu_step, layout), 8, -9), -49);
    EXPECT_NEAR(first_output(with(Activation::situ, layout), 4, 25), 100 * 0.5800256584 * 0.98201379, 1e-6);
    EXPECT_EQ(first_output(with(Activation::relu2, layout), 3, 2), 18);
    EXPECT_EQ(first_output(with(Activation::relu2, layout), -3, 2), 0);
  }
  EXPECT_EQ(first_output(with(Activation::relu2, GateLayout::none), 5, 3), 9);
}

TEST(Reference, TheGateIsClampedAboveAndTheUpProjectionOnBothSides) {
  EXPECT_NEAR(first_output(with(Activation::swiglu_oai), 9, -9), -6 * 7 / (1 + std::exp(-1.702 * 7)), 1e-9);
  ExpertsOptions options;
  options.limit = 2.0F;
  EXPECT_NEAR(first_output(options, -3, 5), 2 * -3 / (1 + std::exp(3.0)), 1e-15);
}

TEST(Reference, BiasesAndTheGate) {
  const Buffer gate_up_bias =
      Buffer::of(DType::fp32, {1, 16}, {1, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0});
  const Buffer down_bias = Buffer::of(DType::fp32, {1, 8}, {10, 0, 0, 0, 0, 0, 0, 0});
  ExpertsOptions options = with(Activation::relu2);
  options.gate_up_bias = gate_up_bias.view();
  options.down_bias = down_bias.view();
  EXPECT_EQ(first_output(options, 2, 4, 0.5), 0.5 * (3 * 3 * 7 + 10));
  EXPECT_EQ(first_output(options, 2, 4, 0.5, true), 2 * 2 * 5 + 10);
}

TEST(Reference, Fp8InputsAreQuantizedBeforeBothGemms) {
  ExpertsOptions options = with(Activation::relu2);
  options.input_precision = InputPrecision::fp8;
  // The scale of x is 1, so 17 ties to 16. All 8 channels of the intermediate are the largest, and keep their
  // value.
  EXPECT_NEAR(first_output(options, 17, 448), 16 * 16 * 448, 1e-2);
  const Buffer one = Buffer::of(DType::fp32, {1}, {1});
  options.gate_up_input_scale = options.down_input_scale = one.view();
  EXPECT_EQ(first_output(options, 3, 3), 28);
  EXPECT_EQ(first_output(options, 17, 448), 448);
}

TEST(Reference, PackedFormatsPutTheEvenColumnInTheLowNibble) {
  std::vector<double> bytes(32, 0);
  bytes[0] = 0xD3;   // 1.5, then -3
  bytes[24] = 0x07;  // 6, at column 48
  const Buffer blocks = Buffer::of(DType::uint8, {1, 1, 32}, bytes);
  const auto values = [](const Weight& weight, int last) {
    const WeightData& data = Access::data(weight);
    return std::array{data.value<double>(0, 0, 0), data.value<double>(0, 0, 1),
                      data.value<double>(0, 0, last)};
  };
  const Buffer e8m0 = Buffer::of(DType::uint8, {1, 1, 2}, {134, 126});
  EXPECT_EQ(values(Weight::mxfp4(blocks.view(), e8m0.view()), 48), (std::array{192.0, -384.0, 3.0}));

  const Buffer e4m3 = Buffer::of(DType::e4m3, {1, 1, 4}, {2, 0, 0, 5});
  const Buffer global = Buffer::of(DType::fp32, {1}, {10});
  EXPECT_EQ(values(Weight::nvfp4(blocks.view(), e4m3.view(), global.view()), 48),
            (std::array{30.0, -60.0, 300.0}));

  const Buffer packed = Buffer::of(DType::int32, {1, 1, 4}, {0xF00000D3, 0, 0, 0});
  const Buffer half = Buffer::of(DType::bf16, {1, 1, 1}, {0.5});
  EXPECT_EQ(values(Weight::int4(packed.view(), half.view()), 7), (std::array{-2.5, 2.5, 3.5}));
}

struct Routed {
  std::vector<double> ids;
  std::vector<double> gates;
};

Routed routed(const std::vector<double>& logits, int top_k, const RouteOptions& options) {
  const Buffer ids(DType::int32, {1, top_k});
  const Buffer gates(DType::fp32, {1, top_k});
  reference_route(Buffer::of(DType::fp32, {1, std::ssize(logits)}, logits).view(), top_k, ids.view(),
                  gates.view(), options);
  return {ids.values(), gates.values()};
}

void expect_routed(const Routed& found, const Routed& expected) {
  EXPECT_EQ(found.ids, expected.ids);
  for (size_t i = 0; i < expected.gates.size(); ++i)
    EXPECT_NEAR(found.gates.at(i), expected.gates[i], 1e-6) << i;
}

TEST(Reference, RouterScores) {
  const std::vector logits{std::log(2.0), std::log(4.0), 0.0, std::log(3.0)};
  RouteOptions options;
  expect_routed(routed(logits, 2, options), {{1, 3}, {4.0 / 7, 3.0 / 7}});
  options.epsilon = 0.3F;
  options.scale = 2;
  expect_routed(routed(logits, 2, options), {{1, 3}, {0.8, 0.6}});
  options = {};
  options.normalize = false;
  expect_routed(routed(logits, 2, options), {{1, 3}, {0.4, 0.3}});
  options.score = Score::sigmoid;
  expect_routed(routed(logits, 2, options), {{1, 3}, {0.8, 0.75}});
  options.score = Score::sqrt_softplus;
  expect_routed(routed(logits, 2, options), {{1, 3}, {std::sqrt(std::log(5.0)), std::sqrt(std::log(4.0))}});
}

TEST(Reference, AGroupRanksByItsBestScoreOrWithABiasItsBestTwo) {
  const std::vector logits{std::log(9.0), -std::log(9.0), std::log(3.0), std::log(4.0)};  // 0.9 0.1, 0.75 0.8
  RouteOptions options;
  options.score = Score::sigmoid;
  options.normalize = false;
  options.groups = 2;
  expect_routed(routed(logits, 2, options), {{0, 1}, {0.9, 0.1}});
  const Buffer bias = Buffer::of(DType::fp32, {4}, {0, 0, 0.1, 0});
  options.bias = bias.view();
  expect_routed(routed(logits, 2, options), {{2, 3}, {0.75, 0.8}});
}

}  // namespace
}  // namespace turnout::test
