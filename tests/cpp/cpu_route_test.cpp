// The CPU router against the float64 reference.
#include "layer.h"
#include "ops/route/internal.h"

namespace turnout::test {
namespace {

struct Routed {
  Buffer ids;
  Buffer gates;
};

Routed room_for(const Buffer& logits, int top_k) {
  const int64_t tokens = logits.view().shape[0];
  return {Buffer(DType::int32, {tokens, top_k}), Buffer(DType::fp32, {tokens, top_k})};
}

Routed routed(const Buffer& logits, int top_k, const RouteOptions& options = {}) {
  Routed out = room_for(logits, top_k);
  route(logits.view(), top_k, out.ids.view(), out.gates.view(), options);
  return out;
}

void expect_reference(const Buffer& logits, int top_k, const RouteOptions& options) {
  const Routed expected = room_for(logits, top_k);
  reference_route(logits.view(), top_k, expected.ids.view(), expected.gates.view(), options);
  const Routed found = routed(logits, top_k, options);
  EXPECT_EQ(found.ids.values(), expected.ids.values());
  EXPECT_TRUE(rows_agree(found.gates, expected.gates, 2e-6));
}

TEST(CpuRoute, EveryOption) {
  struct Shape {
    int experts, top_k, groups, top_groups;
  };
  Random random;
  for (const Shape shape : {Shape{1, 1, 1, 1},
                            {32, 4, 1, 1},
                            {6, 6, 1, 1},
                            {256, 8, 8, 4},
                            {288, 6, 288, 9},
                            {max_experts, max_top_k, 4, 1}}) {
    const Buffer bias = random.fill(Buffer(DType::fp32, {shape.experts}, {2}), -0.1, 0.1);
    for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32}) {
      const Buffer logits = random.fill(Buffer(dtype, {9, shape.experts}, {1, 9}), -4, 4);
      for (const Score score : {Score::softmax, Score::sigmoid, Score::sqrt_softplus}) {
        for (const bool normalize : {false, true}) {
          SCOPED_TRACE(testing::Message() << shape.experts << " experts, score " << static_cast<int>(score));
          RouteOptions options{score, normalize, 0.125F, {}, shape.groups, shape.top_groups, 2.5F};
          expect_reference(logits, shape.top_k, options);
          options.bias = bias.view();
          expect_reference(logits, shape.top_k, options);
        }
      }
    }
  }
}

TEST(CpuRoute, TheLowerIdWinsATie) {
  const Routed out = routed(Buffer::of(DType::bf16, {1, 384}, std::vector<double>(384, 0)), 4);
  EXPECT_EQ(out.ids.values(), (std::vector<double>{0, 1, 2, 3}));
  EXPECT_EQ(out.gates.values(), std::vector<double>(4, 0.25));
}

TEST(CpuRoute, NanRanksLastAndStaysInItsRow) {
  const Buffer logits = Buffer::of(DType::fp32, {3, 4},
                                   {NAN, NAN, NAN, NAN, NAN, -INFINITY, 1, NAN, -INFINITY, 7, -INFINITY, 7});
  const Routed out = routed(logits, 3);
  EXPECT_EQ(out.ids.values(), (std::vector<double>{0, 1, 2, 2, 1, 0, 1, 3, 0}));
  EXPECT_EQ(out.gates.rows(2, 1).values(), (std::vector<double>{0.5, 0.5, 0}));
}

TEST(CpuRoute, ExtremeLogitsGiveFiniteGates) {
  const Buffer logits = Buffer::of(DType::fp32, {2, 2}, {3e38, -3e38, -3e38, -3e38});
  RouteOptions options;
  EXPECT_EQ(routed(logits, 2, options).gates.values(), (std::vector<double>{1, 0, 0.5, 0.5}));
  for (const Score score : {Score::sigmoid, Score::sqrt_softplus}) {
    options.score = score;
    EXPECT_EQ(routed(logits, 2, options).gates.values(), (std::vector<double>{1, 0, 0.5, 0.5}));
  }
}

TEST(CpuRoute, EpsilonJoinsTheNormalisingSum) {
  const Buffer logits = Buffer::of(DType::fp32, {1, 8}, std::vector<double>(8, -50));
  RouteOptions options;
  options.score = Score::sigmoid;
  EXPECT_NEAR(routed(logits, 8, options).gates.get(0), 0.125, 1e-7);
  options.epsilon = 1e-20F;
  EXPECT_NEAR(routed(logits, 8, options).gates.get(0), std::exp(-50.0) / (8 * std::exp(-50.0) + 1e-20), 1e-7);
}

}  // namespace
}  // namespace turnout::test
