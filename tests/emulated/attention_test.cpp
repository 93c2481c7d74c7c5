// The HIP code of attention, the indexer and cache writes against the reference.
#include <algorithm>

#include "../cpp/paged.h"
#include "ops/attention/internal.h"
#include "ops/cache/internal.h"
#include "ops/indexer/internal.h"

namespace turnout::test {
namespace {

testing::AssertionResult close(const Attended& out, const Attended& expected) {
  const double tolerance = out.values.view().dtype == DType::bf16 ? 1e-2 : 1.5e-3;
  for (int64_t row = 0; row < expected.lse.size(); ++row) {
    const double lse = out.lse.get(row);
    if (lse != expected.lse.get(row) && !(std::abs(lse - expected.lse.get(row)) <= 2 * tolerance))
      return testing::AssertionFailure()
             << "row " << row << " has lse " << lse << ", not " << expected.lse.get(row);
  }
  return rows_agree(out.values, expected.values, tolerance);
}

testing::AssertionResult matches(const AttentionCase& inputs) {
  return close(inputs.run(""), inputs.reference());
}
testing::AssertionResult matches(const AttentionSpec& spec) { return matches(AttentionCase(spec)); }

TEST(EmulatedAttention, EachShapeAndFormat) {
  for (const auto& [key_dim, value_dim] : {std::pair{16, 48}, {128, 80}, {192, 128}, {576, 272}}) {
    for (const DType dtype : token_dtypes) {
      EXPECT_TRUE(matches({.requests = {{1, 67}, {9, 12}},
                           .heads = 6,
                           .kv_heads = 2,
                           .key_dim = key_dim,
                           .value_dim = value_dim,
                           .dtype = dtype,
                           .cache = dtype == DType::bf16 ? dtype : DType::e4m3}))
          << key_dim << " x " << value_dim;
    }
  }
}

TEST(EmulatedAttention, WindowsCapsAndSinksOverSplitTiles) {
  for (const int window : {0, 1, 65}) {
    EXPECT_TRUE(matches({.requests = {{70, 150}, {1, 900}, {0, 9}, {8, 66}},
                         .heads = 3,
                         .key_dim = 8,
                         .value_dim = 24,
                         .page_size = 7,
                         .window = window,
                         .softcap = window == 65 ? 2.0F : 0.0F,
                         .sinks = true}))
        << window;
  }
}

TEST(EmulatedAttention, ADecodeHasItsPrefillsBitsUnderBatchInvariant) {
  AttentionCase inputs({.requests = {{150, 1100}},
                        .heads = 8,
                        .key_dim = 8,
                        .value_dim = 24,
                        .sinks = true,
                        .batch_invariant = true});
  ASSERT_NE(inputs.plan("").description.find("whole in one block"), std::string::npos);
  const Attended prefill = inputs.run("");
  EXPECT_TRUE(close(prefill, inputs.reference()));
  const Buffer queries = inputs.q;
  inputs.pages.tokens = 1;
  inputs.pages.starts.set(1, 1);
  for (const int token : {3, 149}) {
    inputs.q = queries.rows(token, 1);
    inputs.pages.lengths.set(0, 951 + token);
    ASSERT_NE(inputs.plan("").description.find("stored segments"), std::string::npos);
    const Attended decode = inputs.run("");
    EXPECT_EQ(decode.values.values(), prefill.values.rows(token, 1).values()) << token;
    EXPECT_EQ(decode.lse.values(), prefill.lse.rows(token, 1).values()) << token;
  }
}

TEST(EmulatedAttention, TwoCachesOf584ByteRows) {
  EXPECT_TRUE(matches(TwoCacheCase({.operation = Operation::sparse_mla,
                                    .requests = {{1, 70}, {2, 34}},
                                    .heads = 3,
                                    .key_dim = 512,
                                    .value_dim = 512,
                                    .cache = DType::e8m0,
                                    .sinks = true})));
}

TEST(EmulatedAttention, WithoutTheCausalMask) {
  for (const bool sinks : {false, true}) {
    EXPECT_TRUE(matches({.requests = {{70, 150}, {2, 900}, {0, 9}, {40, 3}, {5, 0}, {66, 64}},
                         .heads = 2,
                         .key_dim = 24,
                         .value_dim = 16,
                         .page_size = 7,
                         .sinks = sinks,
                         .causal = false}))
        << sinks;
  }
}

TEST(EmulatedAttention, WithoutTheCausalMaskANanStaysInItsColumn) {
  const AttentionCase inputs({.requests = {{20, 10}}, .heads = 1, .causal = false});
  const Attended expected = inputs.reference();
  inputs.values.set(int64_t{inputs.pages.slot(0, 9)} * 64, NAN);
  const Attended out = inputs.run("");
  for (int64_t token = 0; token < 20; ++token) {
    EXPECT_TRUE(std::isnan(out.values.get(token * 64)));
    out.values.set(token * 64, expected.values.get(token * 64));
  }
  EXPECT_TRUE(close(out, expected));
}

TEST(EmulatedAttention, DenseAndSparseMlaInEachFormat) {
  for (const auto& [heads, rope] : {std::pair{4, 0}, {40, 64}}) {
    for (const DType cache : {DType::bf16, DType::e4m3, DType::uint8}) {
      EXPECT_TRUE(matches(
          {.operation = (heads == 4) == (cache == DType::bf16) ? Operation::mla : Operation::sparse_mla,
           .requests = {{2, heads == 4 ? 200 : 40}},
           .heads = heads,
           .key_dim = 512 + rope,
           .value_dim = 512,
           .dtype = cache == DType::uint8 && heads == 40 ? DType::fp16 : DType::bf16,
           .cache = cache}))
          << heads << " heads, dtype " << int(cache);
    }
  }
}

TEST(EmulatedAttention, BadPagesAndQueriesWithNoKey) {
  for (const bool sinks : {false, true}) {
    const AttentionCase inputs(
        {.requests = {{3, 128}, {1, 0}, {4, 2}, {3, 128}}, .heads = 2, .page_size = 4, .sinks = sinks});
    const std::array<double, 3> odd{-1, INT32_MAX, 1.0 * inputs.pages.count};
    for (int i = 0; i < 32; i += 5) inputs.pages.table.set(i, odd[i % 3]);
    inputs.pages.lengths.set(3, INT32_MAX);
    inputs.pages.starts.set(0, 1);
    inputs.pages.starts.set(4, 10);
    EXPECT_TRUE(matches(inputs)) << sinks;
  }
}

TEST(EmulatedAttention, ANanReachesOnlyTheQueriesThatSeeIt) {
  const AttentionCase inputs({.requests = {{20, 40}}, .heads = 1, .sinks = true});
  const Attended expected = inputs.reference();
  inputs.values.set(int64_t{inputs.pages.slot(0, 39)} * 64, NAN);
  const Attended out = inputs.run("");
  EXPECT_TRUE(std::isnan(out.values.get(19 * 64)));
  EXPECT_TRUE(rows_agree(out.values.rows(0, 19), expected.values.rows(0, 19), 1e-2));
}

TEST(EmulatedAttention, MergeInPlace) {
  const std::array parts{AttentionCase({}).run(""), AttentionCase({.window = 3}).run("")};
  parts[0].lse.set(0, -INFINITY);
  parts[0].values.set(0, NAN);
  const Attended expected(DType::fp64, 9, 8, 64);
  reference_merge_attention(parts[0].output(), parts[1].output(), expected.output());
  merge_attention(parts[0].output(), parts[1].output(), parts[1].output());
  EXPECT_TRUE(close(parts[1], expected));
}

TEST(EmulatedCacheWrites, StoreTheReferencesBytes) {
  const Buffer slots = Buffer::of(DType::int64, {4}, {11, -1, 12, 2});
  const Buffer latent = noise(DType::fp16, {4, 512}, 3);
  const Buffer keys = noise(DType::fp16, {4, 48}, 3, 2);
  latent.set(0, NAN);
  const std::array rows{Buffer(DType::uint8, {3, 4, 624}), Buffer(DType::uint8, {3, 4, 624})};
  write_mla_cache(latent.view(), keys.view(), rows[0].view(), slots.view());
  reference_write_mla_cache(latent.view(), keys.view(), rows[1].view(), slots.view(), {});
  EXPECT_TRUE(same_bytes(rows[0], rows[1]));
  for (const bool round_scales : {false, true}) {
    const std::array codes{Buffer(DType::e4m3, {3, 4, 48}), Buffer(DType::e4m3, {3, 4, 48})};
    const std::array scales{Buffer(DType::fp32, {3, 4}), Buffer(DType::fp32, {3, 4})};
    write_index_cache(keys.view(), {codes[0].view(), scales[0].view()}, slots.view(), round_scales);
    reference_write_index_cache(keys.view(), {codes[1].view(), scales[1].view()}, slots.view(), round_scales);
    EXPECT_TRUE(same_bytes(codes[0], codes[1]) && same_bytes(scales[0], scales[1]));
  }
}

TEST(EmulatedIndexer, ScoresForAnyHeadsAndFormat) {
  for (const IndexerSpec& spec : {IndexerSpec{.heads = 5, .dim = 48, .page_size = 3},
                                  {.cache = DType::e4m3, .q = DType::e4m3},
                                  {.requests = {{2, 700}}, .heads = 70, .dim = 144, .cache = DType::e4m3}}) {
    const IndexerCase inputs(spec);
    inputs.pages.table.set(1, -1);
    const Buffer out = inputs.scores(600, "");
    const Buffer expected(DType::fp64, {inputs.pages.tokens, 600});
    reference_index_scores(inputs.q.view(), inputs.weights.view(), inputs.cache(), inputs.pages.batch(),
                           expected.view());
    for (int64_t i = 0; i < out.size(); ++i) {
      if (expected.get(i) != -INFINITY) continue;
      ASSERT_EQ(out.get(i), -INFINITY) << i;
      out.set(i, 0);
      expected.set(i, 0);
    }
    EXPECT_TRUE(rows_agree(out, expected, 2e-6)) << spec.heads;
  }
}

TEST(EmulatedIndexer, TopKIsExactWithAndWithoutThePrefilter) {
  // With one head, half of the scores tie at 0: too many to prefilter, where the weight is negative.
  for (const int heads : {1, 3}) {
    const IndexerCase inputs(
        {.requests = {{2, 17001}, {3, 2}, {1, 70}}, .heads = heads, .dim = 16, .cache = DType::e4m3});
    inputs.weights.set(0, -1);
    inputs.weights.set(1, 1);
    inputs.scales->set(inputs.pages.slot(0, 7), NAN);
    const Buffer scores = inputs.scores(17001, "");
    for (const size_t top_k : {1, 67, 2048, 9000}) {
      const Buffer chosen = inputs.top_k(static_cast<int>(top_k), {.positions = top_k != 67});
      for (int token = 0; token < 6; ++token) {
        const std::vector<double> row = scores.rows(token, 1).values();
        std::vector<int> best;
        for (int i = 0; i < std::ssize(row); ++i) {
          if (row[i] > -INFINITY) best.push_back(i);
        }
        std::ranges::stable_sort(best, std::greater{}, [&](int i) { return row[i]; });
        best.resize(std::min(top_k, best.size()));
        std::ranges::sort(best);
        std::vector<double> expected(top_k, -1);
        for (size_t i = 0; i < best.size(); ++i)
          expected[i] = top_k == 67 ? inputs.pages.slot((token + 1) / 3, best[i]) : best[i];
        EXPECT_EQ(chosen.rows(token, 1).values(), expected) << "top-" << top_k << " of token " << token;
      }
    }
  }
}

}  // namespace
}  // namespace turnout::test
