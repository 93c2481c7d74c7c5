// Plans for cards that are not at hand, which cards a build has code for, and the matrix tile's layouts.
#include "gpu/runtime/targets.h"

#include <set>

#include "../emulated/wave.h"
#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "base/calls/linear.h"
#include "gpu/attention/portable/plan.h"
#include "gpu/indexer/plan.h"
#include "gpu/indexer/top_k/selection.h"
#include "gpu/moe/portable/plan.h"
#include "layer.h"
#include "ops/access.h"
#include "ops/plan.h"

namespace turnout::test {
namespace {

using gpu::amd_card;
using gpu::Card;
using gpu::missing_code;
using gpu::nvidia_card;
namespace portable = gpu::portable;

/// An A100, an RTX 4090, a B200, an RTX 5090, an MI300X and an MI355X.
const std::array cards{nvidia_card(80, 108, 163 << 10),
                       nvidia_card(89, 128, 99 << 10),
                       nvidia_card(100, 148, 227 << 10),
                       nvidia_card(120, 170, 99 << 10),
                       amd_card("gfx942:sramecc+:xnack-", 304, 64 << 10),
                       amd_card("gfx950:sramecc+:xnack-", 256, 160 << 10)};

template <class Problem>
void expect_only_portable(const Problem& problem, const Card& card) {
  EXPECT_STREQ(plan_for("plan", problem, card.facts).kernel->name, "portable") << card.architecture;
  for (const auto& kernel : kernel_table(problem, card.facts)) {
    EXPECT_EQ(kernel.refuses(problem, card.facts) == nullptr, std::string(kernel.name) == "portable")
        << kernel.name << " on " << card.architecture;
  }
}

TEST(Targets, MoePlansFitEachCard) {
  Random random;
  for (const Storage storage : all_storages()) {
    for (const InputPrecision precision : {InputPrecision::native, InputPrecision::fp8}) {
      const Experts experts =
          random.experts({.gate_up = storage, .experts = 1, .options = {.input_precision = precision}});
      for (const Card& card : cards) {
        for (const int tokens : {1, 8, 9, 8192}) {
          const MoeProblem problem{{}, &Access::data(experts), tokens, 4};
          expect_only_portable(problem, card);
          EXPECT_LE(portable::moe_shared_bytes(problem, card.facts), card.facts.shared_bytes)
              << name_of(storage) << " on " << card.architecture;
        }
      }
    }
  }
}

TEST(Targets, LinearPlansFitEachCard) {
  Random random;
  for (const Storage storage : all_storages()) {
    const Weight weight = random.weight(storage, {.experts = 1}, 64, 128, false);
    for (const Card& card : cards) {
      for (const int tokens : {1, 17, 8192})
        expect_only_portable(LinearProblem{&Access::data(weight), tokens}, card);
    }
  }
}

TEST(Targets, MoreSharedMemoryGivesMoreStages) {
  std::vector<int> stages;
  stages.reserve(cards.size());
  for (const Card& card : cards) stages.push_back(portable::wide_tile.stages(4, card.facts));
  EXPECT_EQ(stages, (std::vector{3, 2, 4, 2, 1, 1}));
}

TEST(Targets, AttentionPlansFitEachCard) {
  for (const AttentionKind kind : {AttentionKind::paged, AttentionKind::mla, AttentionKind::sparse_mla}) {
    for (const auto& [key_dim, value_dim] :
         {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}, {320, 256}, {max_key_dim, max_value_dim}}) {
      const AttentionProblem problem{.kind = kind,
                                     .tokens = 8,
                                     .requests = 8,
                                     .heads = 16,
                                     .kv_heads = 1,
                                     .key_dim = key_dim,
                                     .value_dim = value_dim,
                                     .pages = 64,
                                     .page_size = 64,
                                     .max_keys = 4096};
      const portable::FlashShape shape = portable::flash_shape(problem);
      EXPECT_TRUE(shape.key_columns >= key_dim && shape.value_columns >= value_dim);
      for (const Card& card : cards) {
        expect_only_portable(problem, card);
        const int resident = portable::flash_blocks(problem, card.facts) / card.facts.multiprocessors;
        EXPECT_GE(resident, 1);
        EXPECT_LE(resident * shape.shared_bytes(), card.facts.shared_bytes) << card.architecture;
      }
    }
  }
}

TEST(Targets, IndexerPlansFitEachCardInBoundedScratch) {
  const IndexerProblem problem{DType::e4m3, DType::e4m3, 1 << 17, 1, 64, 128, 2048, 64, 1 << 17, 2048};
  for (const Card& card : cards) {
    expect_only_portable(problem, card);
    EXPECT_LE(gpu::indexer_shared_bytes, card.facts.shared_bytes);
    EXPECT_EQ(plan_for("plan", problem, card.facts).workspace_bytes, size_t{256} << 20);
  }
}

TEST(Targets, ThePackageHasCodeForEachCardOfItsGenerations) {
  const std::string package = "sm_80 sm_89 sm_90a sm_100 sm_120";
  for (const int number : {80, 86, 87, 89, 90, 100, 103, 120, 121})
    EXPECT_EQ(missing_code(nvidia_card(number, 1, 1), package), "") << number;
  EXPECT_EQ(missing_code(cards[4], "gfx942 gfx950") + missing_code(cards[5], "gfx942 gfx950"), "");
  for (const int number : {75, 110, 130})
    EXPECT_NE(missing_code(nvidia_card(number, 1, 1), package), "") << number;
}

TEST(Targets, ACardWithNoCodeIsToldWhatWouldHelp) {
  EXPECT_EQ(missing_code(nvidia_card(86, 1, 1), "sm_89 sm_90a"),
            "which is sm_86; expected the CPU, or a card that this build has code for: sm_89, sm_90a. Build "
            "Turnout again with TURNOUT_TARGETS=sm_80.");
  EXPECT_EQ(
      missing_code(amd_card("gfx90a:xnack-", 1, 1), "gfx942"),
      "which is gfx90a; expected the CPU, or a card that this build has code for: gfx942. Turnout has no "
      "kernels for this one.");
}

/// `multiply` passes its right operand as MFMA's A and its left as B, so its sums are D transposed.
TEST(TileLayouts, SixtyFourLanesHoldWhatAmdDocuments) {
  using Layout = gpu::TileLayout<64>;
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 16; ++column) {
      for (const emulated::Holder holder :
           {emulated::holder_of_a(row, column), emulated::holder_of_b(column, row),
            emulated::holder_of_d(column, row)}) {
        EXPECT_EQ(Layout::row(holder.lane, 0), row);
        EXPECT_EQ(Layout::column(holder.lane, holder.item), column);
      }
    }
  }
}

template <int Lanes>
void expect_quarters_share_rows() {
  using Layout = gpu::TileLayout<Lanes>;
  std::set<std::pair<int, int>> held;
  for (int lane = 0; lane < Lanes; ++lane) {
    for (int i = 0; i < 4 * Layout::lane_rows; ++i) {
      held.emplace(Layout::row(lane, i / 4), Layout::column(lane, i % 4));
      const int partner = lane ^ i % 4 * Layout::quarter_distance;
      EXPECT_EQ(Layout::row(partner, i / 4), Layout::row(lane, i / 4));
      EXPECT_EQ(Layout::quarter(partner), Layout::quarter(lane) ^ i % 4);
    }
  }
  EXPECT_EQ(held.size(), 256U);
  EXPECT_EQ(*held.rbegin(), std::pair(15, 15));
}

TEST(TileLayouts, EachElementHasOneLaneAndARowsQuartersMeetByShuffles) {
  expect_quarters_share_rows<32>();
  expect_quarters_share_rows<64>();
}

TEST(Selection, RanksFollowScoresThenPositions) {
  const std::array scores{-3e38F, -1.0F, -1e-45F, 0.0F, 1e-45F, 1.0F, INFINITY};
  uint64_t below = gpu::min_rank;
  for (const float score : scores) {
    EXPECT_GT(gpu::rank_of(score, max_positions), below) << score;
    below = gpu::rank_of(score, 0);
    EXPECT_GT(below, gpu::rank_of(score, 1));
    EXPECT_EQ(gpu::min_score(below), score);
  }
  EXPECT_EQ(gpu::rank_of(-0.0F, 3), gpu::rank_of(0.0F, 3));
  for (const float never : {NAN, -NAN, -INFINITY}) EXPECT_LT(gpu::rank_of(never, 0), gpu::min_rank);
  EXPECT_GT(gpu::min_score(gpu::min_rank), -INFINITY);
}

}  // namespace
}  // namespace turnout::test
