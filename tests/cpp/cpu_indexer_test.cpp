// The indexer on each CPU kernel against the reference.
#include <omp.h>

#include <algorithm>

#include "cpu/indexer/top_k.h"
#include "ops/indexer/internal.h"
#include "paged.h"

namespace turnout::test {
namespace {

/// By sorting.
std::vector<double> best_positions(const std::vector<double>& scores, size_t top_k) {
  std::vector<double> positions;
  for (int i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] > -INFINITY) positions.push_back(i);
  }
  std::ranges::stable_sort(positions, std::greater{}, [&](double i) { return scores[static_cast<int>(i)]; });
  positions.resize(std::min(top_k, positions.size()));
  std::ranges::sort(positions);
  positions.resize(top_k, -1);
  return positions;
}

class CpuIndexer : public OnEachCpuKernel {
 protected:
  [[nodiscard]] testing::AssertionResult scores_match(const IndexerCase& inputs, int columns) const {
    const Buffer out = inputs.scores(columns, options.kernel);
    const Buffer expected(DType::fp64, {out.view().shape[0], columns});
    reference_index_scores(inputs.q.view(), inputs.weights.view(), inputs.cache(), inputs.pages.batch(),
                           expected.view());
    for (int64_t i = 0; i < out.size(); ++i) {
      if (expected.get(i) != -INFINITY) continue;
      if (out.get(i) != -INFINITY)
        return testing::AssertionFailure() << "score " << i << " is " << out.get(i);
      out.set(i, 0);
      expected.set(i, 0);
    }
    return rows_agree(out, expected, 2e-6);
  }
};
TURNOUT_ON_EACH_CPU_KERNEL(CpuIndexer);

TEST_P(CpuIndexer, ScoresInEachFormat) {
  for (const auto& [cache, q] : {std::pair{DType::bf16, DType::bf16},
                                 {DType::fp16, DType::fp16},
                                 {DType::e4m3, DType::bf16},
                                 {DType::e4m3, DType::e4m3}}) {
    EXPECT_TRUE(scores_match(IndexerCase({.cache = cache, .q = q}), 140)) << int(cache) << ", " << int(q);
  }
}

TEST_P(CpuIndexer, ScoresForAnyHeadsAndColumns) {
  for (const auto& [heads, dim] : {std::pair{1, 16}, {5, 48}, {64, 128}, {150, 32}, {70, 256}, {100, 144}}) {
    const IndexerCase inputs({.heads = heads, .dim = dim, .page_size = heads % 7 + 1, .cache = DType::e4m3});
    EXPECT_TRUE(scores_match(inputs, heads % 2 == 0 ? 131 : 67)) << heads << " heads of " << dim;
  }
}

TEST_P(CpuIndexer, KeysThatStandForFourTokens) {
  const IndexerCase inputs({});
  const Buffer expected(DType::int32, {inputs.pages.tokens, 9});
  reference_index_top_k(inputs.q.view(), inputs.weights.view(), inputs.cache(), inputs.pages.batch(),
                        expected.view(), true, 4);
  EXPECT_EQ(inputs.top_k(9, {true, options.kernel, 4}).values(), expected.values());
  // The second request's third token sees no key, and its fourth sees one.
  EXPECT_EQ(expected.get(3 * 9), -1);
  EXPECT_EQ(expected.get(4 * 9), 0);
}

TEST_P(CpuIndexer, BadPagesAndTokensOfNoRequestScoreMinusInfinity) {
  const IndexerCase inputs({.requests = {{3, 4200}, {4, 2}, {2, 30}}, .heads = 2, .dim = 16});
  inputs.pages.table.set(1, -1);
  inputs.pages.table.set(128, inputs.pages.count);
  inputs.pages.starts.set(3, 8);
  EXPECT_TRUE(scores_match(inputs, 4300));
}

TEST_P(CpuIndexer, TopKIsExactlyTheBestOfTheScoresForAnyThreadCount) {
  const IndexerCase inputs(
      {.requests = {{2, 4200}, {5, 3}, {6, 70}}, .heads = 3, .dim = 16, .cache = DType::e4m3});
  inputs.scales->set(inputs.pages.slot(0, 7), NAN);
  const Buffer scores = inputs.scores(4200, options.kernel);
  const int threads_before = omp_get_max_threads();
  for (const auto& [top_k, threads] : {std::pair{1, 1}, {67, 2}, {2048, 3}, {5000, 1}}) {
    omp_set_num_threads(threads);
    const Buffer chosen = inputs.top_k(top_k, {true, options.kernel});
    for (int token = 0; token < 13; ++token) {
      EXPECT_EQ(chosen.rows(token, 1).values(), best_positions(scores.rows(token, 1).values(), top_k))
          << "top-" << top_k << " of token " << token;
    }
  }
  omp_set_num_threads(threads_before);
}

TEST_P(CpuIndexer, SlotsAreThoseOfTheReference) {
  // With one head, half of the scores tie at 0.
  for (const int heads : {1, 32}) {
    const IndexerCase inputs({.heads = heads, .page_size = 3});
    const Buffer expected(DType::int32, {inputs.pages.tokens, 80});
    reference_index_top_k(inputs.q.view(), inputs.weights.view(), inputs.cache(), inputs.pages.batch(),
                          expected.view());
    EXPECT_EQ(inputs.top_k(80, {false, options.kernel}).values(), expected.values());
    EXPECT_EQ(expected.get(69), inputs.pages.slot(0, 69));
  }
}

TEST(CpuIndexerChunks, MoreScoresThanTheWorkspaceHolds) {
  // 128k positions, of which only the last page and one in the middle are in the cache.
  constexpr int keys = 1 << 17;
  IndexerCase inputs({.requests = {{100, 256}}, .heads = 4, .dim = 16, .page_size = 128});
  const Buffer expected = inputs.top_k(64, {});
  const Buffer table(DType::int32, {1, keys / 128});
  table.set(500, inputs.pages.table.get(0));
  table.set(keys / 128 - 1, inputs.pages.table.get(1));
  inputs.pages.table = table;
  inputs.pages.lengths.set(0, keys);
  EXPECT_LT(
      explain_index_top_k(inputs.q.view(), inputs.weights.view(), inputs.cache(), inputs.pages.batch(), 64)
          .workspace_bytes,
      100 * keys * sizeof(float));
  EXPECT_EQ(inputs.top_k(64, {}).values(), expected.values());
}

TEST(TopPositions, TiesZerosAndWhatIsNeverChosen) {
  const std::vector<float> scores{NAN,    -0.0F, 1,        -INFINITY, 0,      std::nextafter(1.0F, 2.0F),
                                  -3e38F, 1,     INFINITY, -NAN,      1e-45F, -0.0F,
                                  -1e-45F};
  for (size_t top_k = 1; top_k <= scores.size() + 1; ++top_k) {
    std::vector<int32_t> positions(top_k, -1);
    cpu::top_positions(scores.data(), static_cast<int>(scores.size()), static_cast<int>(top_k),
                       positions.data());
    EXPECT_EQ(std::vector<double>(positions.begin(), positions.end()),
              best_positions({scores.begin(), scores.end()}, top_k))
        << top_k;
  }
}

}  // namespace
}  // namespace turnout::test
