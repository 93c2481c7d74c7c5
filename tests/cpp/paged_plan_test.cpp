// Plans of attention and the indexer, for devices that need not be present.
#include <gtest/gtest.h>

#include "base/calls/absorbed_mla.h"
#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "ops/plan.h"
#include "turnout/error.h"

namespace turnout::test {
namespace {

constexpr std::array devices{DeviceFacts{}, DeviceFacts{true, 90, 132, 227 << 10},
                             DeviceFacts{true, 80, 108, 163 << 10}};
constexpr std::array key_counts{0, 1, 2048, 1 << 17, max_positions};

/// Some kernel runs every batch, and a workspace serves any with fewer tokens or requests.
template <class Problem>
void expect_total_and_growing(Problem problem, bool request_for_each_token = false) {
  for (const DeviceFacts& device : devices) {
    std::array<size_t, 3> before{};
    for (int tokens = 0; tokens <= std::min<int64_t>(max_query_rows / problem.heads, max_requests);
         tokens += tokens < 20 ? 1 : tokens / 2) {
      size_t with_fewer_requests = 0;
      for (size_t i = 0; const int requests : {std::min(tokens, 1), std::min(tokens, 16), tokens}) {
        problem.tokens = tokens;
        problem.requests = request_for_each_token ? tokens : requests;
        const auto plan = plan_for("plan", problem, device);
        const auto text = [&] {
          return join(plan.kernel->name, " on sm_", device.compute_capability, ", ", tokens, " tokens, ",
                      problem.heads, " heads, ", problem.max_keys, " keys");
        };
        ASSERT_EQ(plan.kernel->refuses(problem, device), nullptr) << text();
        ASSERT_EQ(kernel_table(problem, device).back().refuses(problem, device), nullptr) << text();
        ASSERT_GE(plan.workspace_bytes, std::max({before[i], with_fewer_requests, plan.layout.bytes()}))
            << text();
        before[i++] = with_fewer_requests = plan.workspace_bytes;
      }
    }
  }
}

TEST(PagedPlans, AttentionDispatchIsTotalAndAWorkspaceServesSmallerBatches) {
  using Kind = AttentionKind;
  struct Shape {
    Kind kind;
    int heads, kv_heads, key_dim, value_dim;
  };
  int variant = 0;
  for (const Shape shape : {Shape{Kind::paged, 64, 8, 64, 64},
                            {Kind::paged, 16, 16, 128, 128},
                            {Kind::paged, 64, 4, 192, 128},
                            {Kind::paged, 16, 2, 256, 256},
                            {Kind::paged, 7, 1, 80, 16},
                            {Kind::paged, max_heads, 1, 576, 512},
                            {Kind::mla, 128, 1, 576, 512},
                            {Kind::mla, 20, 1, 512, 512},
                            {Kind::mla, 32, 1, 320, 256},
                            {Kind::sparse_mla, 8, 1, 576, 512},
                            {Kind::sparse_mla, 128, 1, 576, 512}}) {
    for (const CacheFormat format : {CacheFormat::plain, CacheFormat::e4m3, CacheFormat::e4m3_groups}) {
      const bool paged = shape.kind == Kind::paged;
      if (format == CacheFormat::e4m3_groups && (paged || shape.value_dim != GroupedRow::latent)) continue;
      for (const int max_keys : key_counts) {
        ++variant;
        expect_total_and_growing(
            AttentionProblem{shape.kind, variant % 2 == 0 ? DType::bf16 : DType::fp16, format,
                             paged && variant % 5 == 0, true, 0, 0, shape.heads, shape.kv_heads,
                             shape.key_dim, shape.value_dim, 4096, std::array{1, 7, 64}[variant % 3],
                             max_keys, paged && variant % 4 == 0 ? 128 : 0,
                             paged && variant % 7 == 0 ? 30.0F : 0},
            shape.kind == Kind::sparse_mla);
      }
    }
  }
}

TEST(PagedPlans, AWorkspaceForNewTokensServesSmallerBatches) {
  for (const int dim : {64, 128, 192}) {
    for (const int max_keys : key_counts) {
      AttentionProblem problem{.heads = 64,
                               .kv_heads = 8,
                               .key_dim = dim,
                               .value_dim = dim,
                               .pages = 4096,
                               .page_size = 16,
                               .max_keys = max_keys};
      problem.has_new_tokens = true;
      expect_total_and_growing(problem);
    }
  }
}

TEST(PagedPlans, EachHopperKernelHasARowAndHopperMeansTheBest) {
  const DeviceFacts hopper = devices[1];
  const AttentionProblem decode{.tokens = 12,
                                .requests = 12,
                                .heads = 64,
                                .kv_heads = 8,
                                .key_dim = 64,
                                .value_dim = 64,
                                .page_size = 16};
  const auto changed = [&](auto change) {
    AttentionProblem problem = decode;
    change(problem);
    return problem;
  };
  const auto latent = [&](int heads) {
    return changed([=](auto& p) {
      p.kind = AttentionKind::mla, p.heads = heads, p.kv_heads = 1, p.key_dim = 576, p.value_dim = 512;
    });
  };
  const AttentionProblem prefill = changed([](auto& p) { p.tokens = 25; });
  for (const auto& [problem, best] : {std::pair{decode, "decode"},
                                      {changed([](auto& p) { p.tokens = 24; }), "decode"},
                                      {changed([](auto& p) { p.tokens = p.requests = 1; }), "short"},
                                      {prefill, "paged"},
                                      {changed([](auto& p) { p.heads_apart = true; }), "paged"},
                                      {latent(16), "decode"},
                                      {latent(17), "mla"}}) {
    for (const char* forced : {"", "hopper", best})
      EXPECT_STREQ(plan_for("plan", problem, hopper, forced).kernel->name, best);
  }
  EXPECT_STREQ(plan_for("plan", prefill, hopper, "decode").kernel->name, "decode");
  EXPECT_STREQ(plan_for("plan", decode, hopper, "paged").kernel->name, "paged");
  const auto refusal = [&](const AttentionProblem& problem, const char* forced) -> std::string {
    try {
      return plan_for("plan", problem, hopper, forced).kernel->name;
    } catch (const Error& error) {
      return error.what();
    }
  };
  EXPECT_EQ(refusal(decode, "mla"), "plan: kernel \"mla\" does not apply: it runs only MLA.");
  EXPECT_EQ(
      refusal(decode, "fast"),
      "plan: kernel is \"fast\"; expected one of hopper, short, gather, decode, paged, mla, portable on a "
      "GPU.");
  EXPECT_EQ(refusal(changed([](auto& p) { p.key_dim = 512; }), "hopper"),
            "plan: kernel \"hopper\" does not apply: for \"short\", its largest head size is 256; "
            "for \"gather\", it takes only sparse_mla over at most 262144 rows of 512 bfloat16; "
            "for \"decode\", its largest head size is 256; for "
            "\"paged\", its largest head size is 256; for \"mla\", it runs only MLA.");
}

TEST(PagedPlans, IndexerDispatchIsTotalAndItsScratchIsBounded) {
  for (const auto& [q, keys] :
       {std::pair{DType::fp16, DType::fp16}, {DType::bf16, DType::e4m3}, {DType::e4m3, DType::e4m3}}) {
    for (const auto& [heads, dim] : {std::pair{64, 128}, {32, 128}, {3, 16}, {max_heads, max_index_dim}}) {
      for (const int max_keys : key_counts) {
        expect_total_and_growing(IndexerProblem{q, keys, 0, 0, heads, dim, 4096, 64, max_keys, 2048});
      }
      for (const DeviceFacts& device : devices) {
        IndexerProblem problem{q, keys, 1 << 17, 1, heads, dim, 4096, 64, 1 << 17, 2048};
        EXPECT_LT(plan_for("plan", problem, device).workspace_bytes, device.is_gpu ? 1100U << 20 : 33U << 20);
        problem.top_k = 0;
        EXPECT_EQ(plan_for("plan", problem, device).workspace_bytes, 0U) << "index_scores has no workspace";
      }
    }
  }
}

TEST(AbsorbedMlaPlans, LongBlockTablesAreDeclined) {
  const auto takes = [](int tokens, int max_keys) {
    const AbsorbedMlaProblem problem{CacheFormat::plain, tokens, tokens, 16, 128, 64, 512, 128, max_keys};
    return gpu::absorbed_mla_kernels().front().refuses(problem, devices[1]) == nullptr;
  };
  EXPECT_TRUE(takes(1, 1 << 15));
  EXPECT_FALSE(takes(1, 1 << 16));
  EXPECT_TRUE(takes(4, 1 << 13));
  EXPECT_FALSE(takes(2, 1 << 14));
}

}  // namespace
}  // namespace turnout::test
