// Attention on each CPU kernel against the reference, with every unused byte holding NaN.
#include <omp.h>

#include <cstring>

#include "ops/attention/internal.h"
#include "paged.h"

namespace turnout::test {
namespace {

class CpuAttention : public OnEachCpuKernel {
 protected:
  [[nodiscard]] testing::AssertionResult matches(const AttentionCase& inputs) const {
    return agree(inputs.run(options.kernel), inputs.reference());
  }
  [[nodiscard]] testing::AssertionResult matches(const AttentionSpec& spec) const {
    return matches(AttentionCase(spec));
  }
};
TURNOUT_ON_EACH_CPU_KERNEL(CpuAttention);

/// A copy of `from` with other strides.
Buffer restrided(const Buffer& from, const std::vector<int64_t>& strides) {
  const TensorView& view = from.view();
  const Buffer to(view.dtype, {view.shape.begin(), view.shape.begin() + view.rank}, strides, 16);
  const int64_t dim = view.shape[view.rank - 1];
  for (int64_t i = 0; i < from.size(); i += dim) {
    std::memcpy(to.address(i), from.address(i), dim * size_of(view.dtype));
  }
  return to;
}

TEST_P(CpuAttention, AnyGroupOfHeads) {
  for (const auto& [heads, kv_heads] :
       {std::pair{1, 1}, {19, 19}, {4, 2}, {9, 3}, {16, 4}, {5, 1}, {14, 2}, {16, 2}, {20, 1}, {71, 1}}) {
    EXPECT_TRUE(
        matches({.heads = heads, .kv_heads = kv_heads, .key_dim = 16, .value_dim = 24, .sinks = true}))
        << heads << " heads over " << kv_heads;
  }
}

TEST_P(CpuAttention, HeadSizesAndFormats) {
  for (const auto& [key_dim, value_dim] :
       {std::pair{8, 8}, {72, 40}, {80, 80}, {192, 128}, {256, 256}, {64, 512}, {576, 16}}) {
    for (const DType dtype : token_dtypes) {
      for (const DType cache : {dtype, DType::e4m3}) {
        if (cache == DType::e4m3 && key_dim % 16 != 0) continue;
        EXPECT_TRUE(matches({.requests = {{1, 67}, {9, 12}},
                             .heads = 4,
                             .kv_heads = 2,
                             .key_dim = key_dim,
                             .value_dim = value_dim,
                             .dtype = dtype,
                             .cache = cache}))
            << key_dim << " x " << value_dim << ", dtypes " << int(dtype) << " and " << int(cache);
      }
    }
  }
}

TEST_P(CpuAttention, WindowsAndPageSizes) {
  for (const int window : {0, 1, 2, 63, 64, 65, INT32_MAX}) {
    for (const int page_size : {1, 7, 256}) {
      EXPECT_TRUE(matches({.requests = {{70, 150}, {1, 130}, {0, 9}, {8, 66}},
                           .heads = 1 + window % 3,
                           .key_dim = 8,
                           .value_dim = 8,
                           .page_size = page_size,
                           .window = window}))
          << "window " << window << ", pages of " << page_size;
    }
  }
}

TEST_P(CpuAttention, SoftCaps) {
  for (const float softcap : {0.5F, 5.0F, 50.0F, 1e8F}) {
    EXPECT_TRUE(matches({.heads = 2, .dtype = DType::fp16, .softcap = softcap, .sinks = true})) << softcap;
  }
}

TEST_P(CpuAttention, TheSinkCountsOnceForAnyNumberOfSplits) {
  for (const int keys : {511, 512, 1025, 17000}) {
    AttentionCase inputs({.requests = {{2, keys}, {1, 3}},
                          .heads = 4,
                          .kv_heads = 2,
                          .key_dim = 8,
                          .value_dim = 8,
                          .window = keys == 1025 ? 600 : 0});
    inputs.sinks = Buffer::of(DType::fp32, {4}, {10, 12, -INFINITY, 200});
    EXPECT_TRUE(matches(inputs)) << keys;
  }
}

TEST_P(CpuAttention, TwoCachesWithLengths) {
  for (const DType cache : {DType::bf16, DType::e8m0}) {
    TwoCacheCase inputs({.operation = Operation::sparse_mla,
                         .requests = {{1, 600}, {4, 34}},
                         .heads = 3,
                         .key_dim = 512,
                         .value_dim = 512,
                         .cache = cache,
                         .sinks = true});
    EXPECT_TRUE(matches(inputs)) << int(cache);
    inputs.spec.operation = Operation::mla;
    EXPECT_THROW((void)inputs.plan(options.kernel), Error);
  }
}

TEST_P(CpuAttention, MlaAndSparseMlaInEachFormat) {
  for (const auto& [heads, latent, rope] :
       {std::array{4, 512, 64}, {20, 512, 0}, {40, 512, 16}, {8, 256, 64}}) {
    for (const DType cache : {DType::bf16, DType::e4m3, DType::uint8}) {
      if (cache == DType::uint8 && latent != 512) continue;
      AttentionCase inputs({.operation = Operation::sparse_mla,
                            .requests = {{1, 67}, {3, 34}},
                            .heads = heads,
                            .key_dim = latent + rope,
                            .value_dim = latent,
                            .cache = cache,
                            .sinks = rope == 0});
      const Attended sparse = inputs.run(options.kernel);
      EXPECT_TRUE(agree(sparse, inputs.reference())) << heads << " heads, dtype " << int(cache);
      inputs.spec.operation = Operation::mla;
      const Attended dense = inputs.reference();
      EXPECT_TRUE(agree(sparse, dense));
      EXPECT_TRUE(agree(inputs.run(options.kernel), dense));
    }
  }
}

TEST_P(CpuAttention, SparseIndicesOutsideTheCacheAreSkippedAndRepeatsCount) {
  const AttentionCase inputs({.operation = Operation::sparse_mla,
                              .requests = {{3, 600}},
                              .key_dim = 32,
                              .value_dim = 24,
                              .page_size = 5});
  const std::array<double, 5> odd{-1, INT32_MIN, INT32_MAX, 5.0 * inputs.pages.count, inputs.indices.get(1)};
  for (int i = 0; i < 1200; i += 3) inputs.indices.set(i, odd[i % 5]);
  for (int i = 1200; i < 1800; ++i) inputs.indices.set(i, -1);
  EXPECT_TRUE(matches(inputs));
  EXPECT_EQ(inputs.run(options.kernel).lse.get(2 * 8), -INFINITY);
}

TEST_P(CpuAttention, PagesOutsideTheCacheAndKeysPastTheTableAreSkipped) {
  const AttentionCase inputs({.requests = {{40, 128}, {2, 128}}, .heads = 2, .page_size = 4});
  const std::array<double, 3> odd{-1, INT32_MAX, 1.0 * inputs.pages.count};
  for (int i = 0; i < 64; i += 5) inputs.pages.table.set(i, odd[i % 3]);
  inputs.pages.lengths.set(1, INT32_MAX);
  EXPECT_TRUE(matches(inputs));
}

TEST_P(CpuAttention, AQueryWithNoKeyGivesZeros) {
  for (const bool sinks : {false, true}) {
    const AttentionCase inputs({.requests = {{3, 9}, {1, 0}, {4, 2}, {3, 9}}, .heads = 1, .sinks = sinks});
    inputs.pages.starts.set(0, 1);
    inputs.pages.starts.set(4, 9);
    EXPECT_TRUE(matches(inputs));
    const Attended out = inputs.run(options.kernel);
    for (const int token : {0, 3, 4, 5, 9, 10}) {
      EXPECT_EQ(out.values.rows(token, 1).values(), std::vector<double>(64)) << token;
      EXPECT_FLOAT_EQ(out.lse.get(token), sinks ? inputs.sinks->get(0) : -INFINITY) << token;
    }
  }
}

TEST_P(CpuAttention, NoRequestsOrNoPages) {
  AttentionCase inputs({.requests = {}});
  EXPECT_EQ(inputs.run(options.kernel).values.size(), 0);
  inputs.q = noise(DType::bf16, {2, 8, 64}, 1);
  EXPECT_EQ(inputs.run(options.kernel).values.values(), std::vector<double>(2 * 8 * 64));
  AttentionCase no_pages({});
  no_pages.keys = no_pages.values = Buffer(DType::bf16, {0, 16, 1, 64});
  EXPECT_EQ(no_pages.run(options.kernel).lse.values(), std::vector<double>(9 * 8, -INFINITY));
}

TEST_P(CpuAttention, StartsThatDoNotAscendGiveEachTokenToItsFirstRequest) {
  const AttentionCase inputs({.requests = {{4, 20}, {2, 20}, {2, 20}, {2, 20}}});
  inputs.pages.starts.set(2, 1);
  inputs.pages.starts.set(4, -1);
  EXPECT_TRUE(matches(inputs));
}

TEST_P(CpuAttention, ANaNReachesOnlyTheQueriesThatSeeIt) {
  const AttentionCase inputs({.requests = {{30, 40}}, .heads = 2, .window = 8});
  const Attended clean = inputs.run(options.kernel);
  inputs.values.set(inputs.pages.slot(0, 20) * 64, NAN);
  inputs.keys.set(inputs.pages.slot(0, 21) * 64, NAN);
  const Attended out = inputs.run(options.kernel);
  for (int token = 0; token < 30; ++token) {
    const bool sees = token >= 10 && token < 19;
    EXPECT_EQ(std::isnan(out.values.get(token * 128)), sees) << token;
    EXPECT_EQ(same_bytes(out.values.rows(token, 1), clean.values.rows(token, 1)), !sees) << token;
  }
}

TEST_P(CpuAttention, StridesAndFarPagesChangeNoBit) {
  AttentionCase inputs({.heads = 4, .kv_heads = 2});
  const Attended expected = inputs.run(options.kernel);
  inputs.q = restrided(inputs.q, {80, 80 * 9, 1});
  inputs.keys = restrided(inputs.keys, {1 << 28, 64, 16 * 64, 1});  // head-major, and over 4 GiB in all
  inputs.values = restrided(inputs.values, {2 * 16 * 144, 144, 72, 1});
  Attended out(DType::bf16, 9, 4, 64);
  out.values = Buffer(DType::bf16, {9, 4, 64}, {72, 9 * 72, 1});
  out.lse = Buffer(DType::fp32, {9, 4}, {1, 11});
  inputs.run_into(out, workspace_for(inputs.plan(options.kernel)), options.kernel);
  EXPECT_EQ(out.values.values(), expected.values.values());
  EXPECT_EQ(out.lse.values(), expected.lse.values());
}

TEST_P(CpuAttention, AxesOfOneIndexMayHaveAnyStride) {
  AttentionCase inputs({.requests = {{1, 9}}, .heads = 1, .page_size = 1});
  inputs.q = restrided(inputs.q, {3, 5, 1});
  inputs.keys = restrided(inputs.keys, {64, 7, 1, 1});
  EXPECT_TRUE(matches(inputs));
}

TEST_P(CpuAttention, AFlatTableGivesTheSameBitsAndIsNotReadPastItsEnd) {
  AttentionCase inputs({.requests = {{1, 30}, {2, 64}}});
  const Attended expected = inputs.run(options.kernel);
  std::vector<double> list = inputs.pages.table.values();
  list.erase(list.begin() + 2, list.begin() + 4);
  const Buffer table = Buffer::of(DType::int32, {6}, list);
  const Buffer starts = Buffer::of(DType::int32, {2}, {0, 2});
  inputs.batch.block_table = table.view();
  inputs.batch.page_starts = starts.view();
  inputs.pages.lengths.set(1, 90);
  EXPECT_TRUE(same_bytes(inputs.run(options.kernel).values, expected.values));
  starts.set(1, INT32_MAX);
  EXPECT_EQ(inputs.run(options.kernel).lse.get(8), -INFINITY);
}

TEST_P(CpuAttention, BitsDependOnNeitherThreadsNorOtherRequests) {
  AttentionCase inputs({.requests = {{1, 3000}, {40, 700}, {2, 900}}, .key_dim = 16, .value_dim = 16});
  const int threads_before = omp_get_max_threads();
  omp_set_num_threads(1);
  const Attended expected = inputs.run(options.kernel);
  omp_set_num_threads(3);
  const Attended out = inputs.run(options.kernel);
  omp_set_num_threads(threads_before);
  EXPECT_TRUE(same_bytes(out.values, expected.values) && same_bytes(out.lse, expected.lse));
  inputs.q = inputs.q.rows(0, 1);
  EXPECT_TRUE(same_bytes(inputs.run(options.kernel).lse, expected.lse.rows(0, 1)));
}

TEST_P(CpuAttention, MoreQueryBlocksThanOneChunkHolds) {
  EXPECT_TRUE(matches({.requests = std::vector<RequestSpec>(1100, {1, 2}),
                       .heads = 1,
                       .key_dim = 8,
                       .value_dim = 8,
                       .page_size = 1}));
}

TEST_P(CpuAttention, MoreSplitsThanTheWorkspaceHolds) {
  // Each token has 64 splits of 32 rows, and few valid keys in them.
  AttentionCase inputs({.operation = Operation::sparse_mla,
                        .requests = {{5, 40}},
                        .heads = 32,
                        .key_dim = 512,
                        .value_dim = 512});
  inputs.indices = Buffer(DType::int32, {5, 1 << 14});
  for (int i = 0; i < 5 << 14; i += 701) inputs.indices.set(i, inputs.pages.slot(0, i % 40));
  EXPECT_LT(inputs.plan(options.kernel).workspace_bytes, 5U * 64 * 32 * 512 * sizeof(float));
  EXPECT_TRUE(matches(inputs));
}

TEST(CpuMerge, JoinsTwoSetsOfKeysIntoTheWhole) {
  for (const DType dtype : token_dtypes) {
    AttentionCase inputs({.operation = Operation::sparse_mla,
                          .requests = {{20, 40}},
                          .key_dim = 72,
                          .value_dim = 72,
                          .page_size = 1,
                          .dtype = dtype});
    const Attended whole = inputs.reference();
    const std::vector<double> chosen = inputs.indices.values();
    const auto part = [&](bool early) {
      for (int i = 0; i < 800; ++i) inputs.indices.set(i, (i % 40 < 30) == early ? chosen[i] : -1);
      return inputs.run("");
    };
    const Attended first = part(true);
    const Attended second = part(false);
    second.values.set(0, NAN);  // the first tokens see none of the late keys
    Attended expected(DType::fp64, 20, 8, 72);
    reference_merge_attention(first.output(), second.output(), expected.output());
    EXPECT_TRUE(rows_agree(expected.values, whole.values, 2 * cpu_tolerance(dtype)));
    merge_attention(first.output(), second.output(), second.output());
    EXPECT_TRUE(agree(second, expected));
    EXPECT_NEAR(second.lse.get(159), whole.lse.get(159), 1e-4);
  }
}

TEST(CpuMerge, TwoEmptyPartsGiveZeros) {
  const Attended part(DType::bf16, 1, 1, 8);
  const Attended out(DType::bf16, 1, 1, 8);
  part.lse.set(0, -INFINITY);
  merge_attention(part.output(), part.output(), out.output());
  EXPECT_EQ(out.values.values(), std::vector<double>(8));
  EXPECT_EQ(out.lse.get(0), -INFINITY);
}

TEST(Reference, AttentionByHand) {
  // Position 2 with a window of 2 sees scores of 0.5 * 2 and 0.5 * 4, beside a sink of 3.
  const Buffer q = Buffer::of(DType::bf16, {1, 1, 8}, {2, 0, 0, 0, 0, 0, 0, 0});
  const Buffer cache(DType::bf16, {3, 1, 1, 8});
  for (int i = 0; i < 16; ++i) cache.set(i, i < 8 ? 2 : 1);
  const Buffer table = Buffer::of(DType::int32, {1, 3}, {2, 1, 0});
  const Buffer starts = Buffer::of(DType::int32, {2}, {0, 1});
  const Buffer lengths = Buffer::of(DType::int32, {1}, {3});
  const Buffer sinks = Buffer::of(DType::fp32, {1}, {3});
  const Attended out(DType::fp64, 1, 1, 8);
  AttentionOptions options;
  options.scale = 0.5;
  options.window = 2;
  options.softcap = 4;
  options.sinks = sinks.view();
  AttentionInputs("reference_attention", q.view(), cache.view(), cache.view(),
                  {table.view(), starts.view(), lengths.view()}, options)
      .run_reference(out.output());
  const double low = std::exp(4 * std::tanh(0.25));
  const double high = std::exp(4 * std::tanh(0.5));
  EXPECT_DOUBLE_EQ(out.values.get(7), (low + 2 * high) / (low + high + std::exp(3)));
  EXPECT_DOUBLE_EQ(out.lse.get(0), std::log(low + high + std::exp(3)));
}

}  // namespace
}  // namespace turnout::test
