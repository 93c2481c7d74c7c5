// The GPU kernels' index arithmetic, on the host.
#include <gtest/gtest.h>

#include <set>

#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/prefill/trailing_combine.h"

namespace turnout::gpu {
namespace {

using sm90::InputOrder;
namespace prefill = sm90::prefill;

constexpr int consumer_warps = 8;
constexpr int quads = 8;
constexpr std::array orders{InputOrder::natural, InputOrder::nibbles_to_16_bits, InputOrder::bytes_to_16_bits,
                            InputOrder::nibbles_to_8_bits};

void expect_tiles_cover(TileShape shape, int slots) {
  constexpr int first = 1000;
  const int tiles = shape.tiles_for(slots);
  int next = first;
  for (int index = 0; index < tiles; ++index) {
    const SlotTile tile = shape.tile(7, first, slots, index);
    ASSERT_EQ(tile.first, next);
    ASSERT_TRUE(tile.count >= 1 && tile.count <= shape.width);
    ASSERT_TRUE(index == tiles - 1 || tile.count % shape.step == 0);
    ASSERT_EQ(tile.index_in_group, index % max_tile_group);
    ASSERT_EQ(tile.group_size, std::min(max_tile_group, tiles - index / max_tile_group * max_tile_group));
    next += tile.count;
  }
  ASSERT_EQ(next, first + slots);
}

TEST(SlotTiles, CoverEachSlotOnce) {
  for (const TileShape shape : {TileShape{8, 8}, TileShape{16, 1}, TileShape{96, 16}, TileShape{144, 16},
                                prefill::slot_major_shape}) {
    for (int slots = 1; slots < 1500; ++slots) expect_tiles_cover(shape, slots);
    expect_tiles_cover(shape, 320000);
  }
}

TEST(SlotTiles, AreEven) {
  const TileShape shape{144, 16};
  EXPECT_EQ(shape.tile(0, 0, 150, 0).count, 80);
  EXPECT_EQ(shape.tile(0, 0, 150, 1).count, 70);
}

TEST(StoredColumn, PermutesEachBlockOrKTile) {
  for (const InputOrder order : orders) {
    const int span = order == InputOrder::nibbles_to_8_bits ? 128 : 32;
    std::set<int> columns;
    for (int column = 2 * span; column < 3 * span; ++column)
      columns.insert(sm90::stored_column(column, order));
    EXPECT_EQ(std::ssize(columns), span);
    EXPECT_EQ(*columns.begin(), 2 * span);
    EXPECT_EQ(*columns.rbegin(), 3 * span - 1);
    const sm90::InputForm form{order, 1};
    EXPECT_EQ(form.row_bytes(2 * span + 32), 3 * span);
  }
}

/// What no two of a warp's quads may share. One ldmatrix takes a vector of all eight quads' rows. Without it,
/// two neighbouring quads take a whole row each, of 64 bytes.
int banks_of(int row, int quad, InputOrder order) {
  return order == InputOrder::nibbles_to_8_bits ? quad / 2 * 2 + row % 2 : row % 8;
}

TEST(PrefillRows, GateUpPairsAreNeighboursAndFreeOfBankConflicts) {
  for (const InputOrder order : orders) {
    std::set<int> channels;
    for (int warp = 0; warp < consumer_warps; ++warp) {
      for (int index = 0; index < 2; ++index) {
        std::set<int> banks;
        for (int quad = 0; quad < quads; ++quad) {
          const int channel = prefill::gate_up_channel(warp, quad, index, order);
          const int pair = sm90::stored_column(prefill::gate_up_channel(warp, quad, 0, order), order) / 2 * 2;
          EXPECT_EQ(sm90::stored_column(channel, order),
                    pair + (index ^ prefill::gate_up_swizzle(quad, order)));
          // The quantiser relies on this.
          if (order == InputOrder::natural || order == InputOrder::nibbles_to_8_bits) {
            EXPECT_EQ(pair, 16 * warp + 2 * quad);
          }
          channels.insert(channel);
          banks.insert(banks_of(channel, quad, order));
        }
        EXPECT_EQ(banks.size(), 8U);
      }
    }
    EXPECT_EQ(channels.size(), size_t{prefill::half_rows});
    EXPECT_EQ(*channels.rbegin(), prefill::half_rows - 1);
  }
}

TEST(PrefillRows, DownRowsComeInFoursFreeOfBankConflicts) {
  for (const InputOrder order : orders) {
    std::set<int> rows;
    for (int warp = 0; warp < consumer_warps; ++warp) {
      for (int index = 0; index < 4; ++index) {
        std::set<int> banks;
        for (int quad = 0; quad < quads; ++quad) {
          const int row = prefill::down_row(warp, quad, index, order);
          EXPECT_EQ(row / 4, warp * quads + quad);
          rows.insert(row);
          banks.insert(banks_of(row, quad, order));
        }
        EXPECT_EQ(banks.size(), 8U);
      }
    }
    EXPECT_EQ(rows.size(), size_t{prefill::tile_rows});
  }
}

TEST(PrefillRows, AnOutputStageIsFilledFreeOfBankConflicts) {
  std::set<int> offsets;
  for (int slot = 0; slot < prefill::output_stage_slots; slot += 8) {
    for (int row = 0; row < prefill::tile_rows; row += 16) {
      for (int odd = 0; odd < 2; ++odd) {
        // Half of a warp stores at once: four rows of one slot from each lane.
        std::set<int> banks;
        for (int lane = 0; lane < 16; ++lane) {
          const int offset = prefill::output_offset(slot + lane % 4 * 2 + odd, row + lane / 4 * 4);
          offsets.insert(offset);
          banks.insert(offset % 128 / 8);
        }
        EXPECT_EQ(banks.size(), 16U);
      }
    }
  }
  EXPECT_EQ(offsets.size(), size_t{prefill::output_stage_slots} * prefill::tile_rows / 4);
  EXPECT_EQ(*offsets.rbegin(), prefill::output_stage_slots * prefill::tile_rows * 2 - 8);
}

TEST(PrefillKOrder, VisitsEachIterationOnceAndFromBothEndsTheLastFirst) {
  for (int k_iters = 1; k_iters < 60; ++k_iters) {
    for (const bool from_both_ends : {false, true}) {
      prefill::KOrder order(k_iters, from_both_ends);
      std::set<int> taken{order.next()};
      ASSERT_EQ(*taken.begin(), from_both_ends ? k_iters - 1 : 0);
      for (int step = 1; step < k_iters; ++step) ASSERT_TRUE(taken.insert(order.next()).second);
      ASSERT_EQ(*taken.begin(), 0);
      ASSERT_EQ(*taken.rbegin(), k_iters - 1);
    }
  }
}

TEST(PrefillKOrder, IsTheSameByPairs) {
  for (int k_iters = 1; k_iters < 60; ++k_iters) {
    for (const bool from_both_ends : {false, true}) {
      prefill::KOrder order(k_iters, from_both_ends);
      prefill::KOrder by_pairs = order;
      for (int left = ceil_div(k_iters, 2); left > 0; --left) {
        const int pair = by_pairs.next_pair();
        for (const int within : {0, 1}) {
          const int k = 2 * pair + (from_both_ends ? 1 - within : within);
          if (k >= k_iters) continue;
          ASSERT_EQ(order.next(), k);
        }
      }
    }
  }
}

void expect_most_blocks_stay(const MoeProblem& problem, int sms, int cluster) {
  const auto handover = prefill::Handover::of(problem, {true, 90, sms, 227 << 10}, cluster);
  ASSERT_LE(handover.leaving * cluster, std::min(sms / 4 + 1, prefill::Handover::max_sms));
  ASSERT_LT(handover.leaving * cluster, sms);
  ASSERT_TRUE(std::is_sorted(handover.at, handover.at + handover.leaving));
  ASSERT_TRUE(handover.leaving == 0 || (handover.at[0] > 0 && handover.at[handover.leaving - 1] <= 1));
}

TEST(PrefillHandover, LeavesMostBlocksToFinishDown) {
  ExpertsData experts;
  MoeProblem problem;
  problem.experts = &experts;
  for (experts.intermediate = 32; experts.intermediate <= 32768; experts.intermediate *= 2) {
    for (problem.top_k = 1; problem.top_k <= max_top_k; ++problem.top_k) {
      for (const int sms : {2, 8, 16, 78, 132}) {
        for (const int cluster : {1, 2}) expect_most_blocks_stay(problem, sms, cluster);
      }
    }
  }
  experts.intermediate = 768;
  problem.top_k = 8;
  EXPECT_EQ(prefill::Handover::of(problem, {true, 90, 132, 227 << 10}, 2).leaving, 16);
}

TEST(DecodeSplitK, CoversEveryColumnAndRowWithinABlock) {
  namespace decode = sm90::decode;
  WeightData weight;
  weight.format = Format::mxfp4;
  for (weight.columns = 32; weight.columns <= 16384; weight.columns += 32) {
    for (weight.rows = 32; weight.rows <= 448; weight.rows += 32) {
      const decode::SplitK split_k = decode::SplitK::of(weight);
      ASSERT_GE(split_k.splits * split_k.k_iters * decode::slice_bytes, weight.row_bytes());
      ASSERT_LT(split_k.splits * (split_k.k_iters - 1) * decode::slice_bytes, weight.row_bytes());
      ASSERT_LE(split_k.splits * split_k.group_tiles, decode::consumer_warps);
      ASSERT_EQ(weight.rows % (split_k.group_tiles * decode::tile_rows), 0);
    }
  }
}

}  // namespace
}  // namespace turnout::gpu
