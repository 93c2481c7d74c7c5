// Attention's stream-K schedulers, run on the host.
#include "gpu/attention/scheduler/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "gpu/attention/sm90/decode/plan.h"
#include "gpu/attention/sm90/mla/plan.h"
#include "gpu/attention/sm90/paged/plan.h"
#include "gpu/indexer/sm90/plan.h"

namespace turnout::gpu {
namespace {

struct Batch {
  AttentionProblem problem;
  std::vector<int32_t> starts{0};
  std::vector<int32_t> lengths;

  void add(int queries, int keys) {
    starts.push_back(starts.back() + queries);
    lengths.push_back(keys);
    problem.tokens = std::max(starts.back(), 1);
    ++problem.requests;
  }

  [[nodiscard]] StreamKSchedule schedule(AttentionTile tile, int blocks) const {
    return StreamKSchedule::of(
        problem,
        {.query_starts = starts.data(), .kv_lens = lengths.data(), .position_step = problem.causal ? 1 : 0},
        tile, blocks);
  }

  /// By the definition, and not by the library's own arithmetic.
  [[nodiscard]] int last_key_of(int request, int token) const {
    return lengths[request] - (problem.causal ? starts[request + 1] - token : 1);
  }

  [[nodiscard]] KeyRange seen_by(int request, int token) const {
    const int end = last_key_of(request, token) + 1;
    return {problem.window > 0 ? std::max(end - problem.window, 0) : 0, std::min(end, problem.max_keys)};
  }
};

/// What the device finds by a prefix sum.
BlockStart start_of(const StreamKSchedule& schedule, int block) {
  BlockStart start;
  int64_t total = 0;
  for (int request = 0; request < schedule.request_count; ++request) {
    total += schedule.total_of(schedule.cost_of(request));
    if (schedule.cost_of(request).in_rounds > 0) start.long_request = request;
  }
  const int64_t range_cost =
      schedule.range_cost_of(total, schedule.request_count > 0 ? schedule.total_of(schedule.cost_of(0)) : 0);
  int64_t offset = range_cost * (block / schedule.blocks_per_group);
  const int64_t length = std::min(range_cost, total - offset);
  for (int request = 0; request < schedule.request_count && offset >= 0; ++request) {
    const RequestCost cost = schedule.cost_of(request);
    if (offset < schedule.total_of(cost))
      start.range = RangeStart::of(request, cost, offset, range_cost, length);
    offset -= schedule.total_of(cost);
  }
  return start;
}

DecodeRangeStart start_of(const StreamKSchedule& schedule, const DecodeSchedule& decode, int block) {
  int64_t total = 0;
  for (int request = 0; request < schedule.request_count; ++request)
    total += decode.cost_of(schedule, request).total();
  EXPECT_LE(total, std::numeric_limits<int>::max() / 2);
  const int range_cost = decode.range_cost_of(static_cast<int>(total));
  int offset = range_cost * block;
  const int length = std::min(range_cost, static_cast<int>(total) - offset);
  for (int request = 0; request < schedule.request_count; ++request) {
    const DecodeCost cost = decode.cost_of(schedule, request);
    if (offset < cost.total())
      return {.request = request, .offset = offset, .range_cost = range_cost, .length = length, .cost = cost};
    offset -= cost.total();
  }
  return {};
}

using TileName = std::tuple<int, int, int>;

TileName name_of(const TileRows& rows) { return {rows.first_token, rows.kv_head, rows.first_row}; }

struct Assignment {
  /// In the order of their blocks, with their segments joined.
  std::map<TileName, std::vector<Split>> splits;
  std::map<TileName, std::vector<std::pair<int, MergeTask>>> merge_tasks;
  /// Each block's keys, in whole tiles, and its splits' overheads.
  std::vector<int64_t> work;

  /// The KV heads of each split.
  int heads_per_block = 1;

  Assignment() = default;

  explicit Assignment(const StreamKSchedule& schedule) : work(schedule.blocks()) {
    for (int block = 0; block < schedule.blocks(); ++block) {
      const BlockStart start = start_of(schedule, block);
      add(block, RangeIterator::merge_task(schedule, block, start), RangeIterator(schedule, block, start),
          schedule, start);
    }
  }

  Assignment(const StreamKSchedule& schedule, const DecodeSchedule& decode)
      : work(schedule.blocks()), heads_per_block(decode.heads_per_block()) {
    for (int block = 0; block < schedule.blocks(); ++block) {
      const DecodeRangeIterator range(block, start_of(schedule, decode, block));
      add(block, range.merge_task(schedule, decode), range, schedule, decode);
    }
  }

 private:
  void add(int block, const MergeTask& merge_task, auto range, const StreamKSchedule& schedule,
           const auto& context) {
    if (merge_task.rows.count > 0) merge_tasks[name_of(merge_task.rows)].emplace_back(block, merge_task);
    std::optional<KeyRange> segments;
    for (Split split; range.next(schedule, context, split);) {
      EXPECT_EQ(split.resumes, segments.has_value());
      // Costs are estimates, which a window makes rough.
      EXPECT_LE(split.keys.end - split.keys.begin,
                int64_t{schedule.window > 0 ? 4 : 2} * schedule.segment_keys);
      if (segments) {
        EXPECT_EQ(split.keys.begin, segments->end);
        split.keys.begin = segments->begin;
      }
      segments = split.continues ? std::optional(split.keys) : std::nullopt;
      if (split.continues) {
        EXPECT_FALSE(split.is_first);
        continue;
      }
      EXPECT_TRUE(split.partial < 0 || split.partial / 2 == block);
      splits[name_of(split.rows)].push_back(split);
      work[block] += schedule.tile.overhead + schedule.key_tiles(split.keys) * schedule.tile.keys;
    }
    EXPECT_FALSE(segments);
  }
};

/// The splits are consecutive, and hold all the keys that the rows see, and none before or after those.
void expect_keys_covered(const Batch& batch, const std::vector<Split>& splits) {
  const Split& first = splits.front();
  int next = first.keys.begin;
  for (const Split& split : splits) {
    ASSERT_EQ(split.keys.begin, next);
    ASSERT_GE(split.keys.end, next);
    ASSERT_EQ(split.is_first, &split == &first);
    next = split.keys.end;
  }
  KeyRange all{std::numeric_limits<int>::max(), 0};
  for (int row = first.rows.first_row; row < first.rows.first_row + first.rows.count; ++row) {
    const int query = row / batch.problem.group();
    const int token = first.rows.first_token + query;
    ASSERT_EQ(first.first_position + (batch.problem.causal ? query : 0),
              batch.last_key_of(first.request, token));
    const KeyRange seen = batch.seen_by(first.request, token);
    if (seen.begin < seen.end) all = {std::min(all.begin, seen.begin), std::max(all.end, seen.end)};
  }
  if (all.end == 0) {
    ASSERT_EQ(next, first.keys.begin);
  } else {
    ASSERT_EQ(std::pair(first.keys.begin, next), std::pair(all.begin, all.end));
  }
}

/// Every block but a tile's first has a merge task, which names that tile's partial results.
void expect_merge_tasks_name_partials(const StreamKSchedule& schedule, const std::vector<Split>& splits,
                                      const std::vector<std::pair<int, MergeTask>>& merge_tasks) {
  ASSERT_EQ(merge_tasks.size() + 1, splits.size());
  ASSERT_EQ(splits.front().partial < 0, merge_tasks.empty());
  int index = 0;
  for (const auto& [block, merge_task] : merge_tasks) {
    ++index;
    ASSERT_EQ(merge_task.splits, static_cast<int>(splits.size()));
    ASSERT_EQ(merge_task.rows.count, splits.front().rows.count);
    ASSERT_EQ(block, merge_task.first_block + index * schedule.blocks_per_group);
    ASSERT_EQ(splits.front().partial, 2 * merge_task.first_block + 1);
    ASSERT_EQ(splits[index].partial, 2 * block);
  }
}

void expect_rows_covered(const Batch& batch, const StreamKSchedule& schedule, const Assignment& assignment) {
  const int heads = batch.problem.heads;
  const int group = batch.problem.group();
  std::vector<int> times(static_cast<size_t>(batch.starts.back()) * heads);
  for (const auto& [name, splits] : assignment.splits) {
    const TileRows& rows = splits.front().rows;
    ASSERT_LE(rows.count, schedule.tile.rows);
    for (int row = rows.first_row; row < rows.first_row + rows.count; ++row) {
      for (int kv_head = rows.kv_head; kv_head < rows.kv_head + assignment.heads_per_block; ++kv_head)
        ++times.at((rows.first_token + row / group) * heads + kv_head * group + row % group);
    }
  }
  for (int row = 0; std::cmp_less(row, times.size()); ++row)
    ASSERT_EQ(times[row], row / heads >= schedule.first_token && row / heads < schedule.end_token ? 1 : 0)
        << row;
}

void expect_exact(const Batch& batch, const StreamKSchedule& schedule, Assignment assignment) {
  expect_rows_covered(batch, schedule, assignment);
  std::set<int> partials;
  for (const auto& [name, splits] : assignment.splits) {
    expect_keys_covered(batch, splits);
    expect_merge_tasks_name_partials(schedule, splits, assignment.merge_tasks[name]);
    for (const Split& split : splits) ASSERT_TRUE(split.partial < 0 || partials.insert(split.partial).second);
  }
  ASSERT_EQ(assignment.merge_tasks.size(), assignment.splits.size());
}

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int up_to(int limit) { return static_cast<int>(engine_() % (limit + 1)); }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[up_to(static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

Batch random_batch(Random& random) {
  Batch batch;
  AttentionProblem& problem = batch.problem;
  problem.kv_heads = random.one_of({1, 1, 2, 3, 8});
  problem.heads = problem.kv_heads * random.one_of({1, 3, 8, 20, 128, 130});
  problem.key_dim = random.one_of({64, 128});
  const int longest = random.one_of({10, 300, 5000, 200'000, max_positions - 1000});
  if (longest <= 200'000) problem.dtype = DType::fp16;  // which has shorter segments
  if (random.up_to(4) == 0) {
    problem.kind = AttentionKind::sparse_mla;
    problem.max_keys = random.up_to(longest);
    problem.has_lengths = random.up_to(2) > 0;
    const bool equal = !problem.has_lengths || random.up_to(1) == 0;
    for (int left = random.up_to(20); left >= 0; --left)
      batch.add(1, equal ? problem.max_keys : random.up_to(problem.max_keys));
    return batch;
  }
  problem.max_keys = random.one_of({max_positions, longest, longest / 2});
  problem.window = random.one_of({0, 0, 1, 128, 1 + random.up_to(longest)});
  problem.causal = problem.window > 0 || random.up_to(1) == 0;
  const int max_queries = random.one_of({1, 4, 1 + 8000 / problem.heads});
  for (int left = random.up_to(random.one_of({1, 4, 20})); left > 0; --left)
    batch.add(random.up_to(max_queries), random.up_to(longest));
  return batch;
}

TEST(StreamKSchedule, CoversEachRowAndKeyOnce) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Batch batch = random_batch(random);
    const AttentionTile tile =
        random.one_of({sm90::paged::tile_of({64, 64}), sm90::paged::tile_of({256, 256}), sm90::mla::tile,
                       sm90::indexer::tile});
    const int blocks = random.one_of({1, 3, 7, 108, 132, 264});
    StreamKSchedule schedule = batch.schedule(tile, blocks);
    if (seed % 2 == 0) schedule.align_equal_requests();
    if (batch.problem.has_lengths) schedule.align_short_requests();
    ASSERT_TRUE(schedule.blocks() >= 1 && schedule.blocks() <= blocks);
    if (random.up_to(3) == 0) {
      schedule.first_token = random.up_to(batch.problem.tokens);
      schedule.end_token = schedule.first_token + random.up_to(batch.problem.tokens - schedule.first_token);
    }
    expect_exact(batch, schedule, Assignment(schedule));
  }
}

TEST(SegmentGrid, CountsItsOwnStarts) {
  for (const SegmentGrid grid :
       {SegmentGrid{9, 14}, SegmentGrid{11, 18}, SegmentGrid{14, 14}, SegmentGrid{}}) {
    int length = 1 << grid.min_bits;
    for (int index = 0, start = 0; start < max_positions; ++index, start += length) {
      if (start >= 8 * int64_t{length} && length < 1 << grid.max_bits) length *= 2;
      ASSERT_EQ(grid.start_of(index), start);
      ASSERT_EQ(grid.index_of(start), index);
      ASSERT_EQ(grid.index_of(std::min(start + length - 1, max_positions)), index);
    }
  }
}

/// A tile's splits under `batch_invariant`: the segment with the sink, and then each that has any of its
/// keys.
void expect_segments_covered(const StreamKSchedule& schedule, const std::vector<Split>& splits) {
  const TileRows& rows = splits.front().rows;
  const KeyRange keys =
      schedule.keys_of({0, 0, splits.front().first_position}, rows.first_row, rows.first_row + rows.count);
  std::vector<int> segments{0};
  for (int index = std::max(schedule.grid.index_of(keys.begin), 1); schedule.grid.start_of(index) < keys.end;
       ++index)
    segments.push_back(index);
  ASSERT_EQ(splits.size(), segments.size());
  for (size_t i = 0; i < splits.size(); ++i) {
    const Split& split = splits[i];
    const int end = std::min(schedule.grid.start_of(segments[i] + 1), keys.end);
    const int begin = std::min(std::max(schedule.grid.start_of(segments[i]), keys.begin), end);
    ASSERT_EQ(std::pair(split.keys.begin, split.keys.end),
              std::pair(begin - begin % schedule.tile.keys, end));
    ASSERT_EQ(split.is_first, i == 0);
    if (schedule.spread_segments > 0) {
      ASSERT_LT(segments[i], schedule.spread_segments);
      ASSERT_EQ(std::pair(split.partial, split.fold),
                std::pair(schedule.spread_row(rows, segments[i]), Fold::none));
    } else if (splits.size() == 1) {
      ASSERT_EQ(std::pair(split.partial, split.fold), std::pair(-1, Fold::none));
    } else {
      ASSERT_EQ(split.partial, splits.front().partial) << "one block has them all";
      ASSERT_EQ(split.fold, i == 0 ? Fold::first : (i + 1 == splits.size() ? Fold::last : Fold::middle));
    }
  }
}

TEST(StreamKSchedule, CutsABatchInvariantTileOnlyBetweenSegments) {
  std::array<int, 2> spread{};
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Batch batch = random_batch(random);
    if (!batch.lengths.empty() && std::ranges::max(batch.lengths) > 200'000) continue;
    batch.problem.batch_invariant = true;
    batch.problem.value_dim = 32;
    const AttentionTile tile = random.one_of({sm90::paged::tile_of({64, 64}), sm90::mla::tile});
    const int blocks = random.one_of({1, 7, 132});
    StreamKSchedule schedule = batch.schedule(tile, blocks);
    schedule.align_equal_requests();
    ++spread.at(schedule.spread_segments > 0 ? 1 : 0);
    ASSERT_LE(int64_t{schedule.spread_segments} * batch.problem.tokens * batch.problem.heads,
              max_spread_rows(batch.problem, blocks * tile.rows));
    Assignment assignment;
    for (int block = 0; block < schedule.blocks(); ++block) {
      const BlockStart start = start_of(schedule, block);
      RangeIterator range(schedule, block, start);
      const std::vector<Split>* last = nullptr;
      Split split;
      for (bool same_rows = false; range.next<true, Invariance::always>(schedule, start, split);
           same_rows = range.is_within_tile()) {
        auto& splits = assignment.splits[name_of(split.rows)];
        ASSERT_EQ(same_rows, &splits == last);
        splits.push_back(split);
        last = &splits;
      }
    }
    expect_rows_covered(batch, schedule, assignment);
    for (const auto& [name, splits] : assignment.splits) expect_segments_covered(schedule, splits);
  }
  EXPECT_GT(std::ranges::min(spread), 30);
}

TEST(DecodeSchedule, CoversEachRowAndKeyOnce) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Batch batch = random_batch(random);
    ASSERT_TRUE(DecodeSchedule::can_count(batch.problem));
    const int blocks = random.one_of({1, 3, 7, 108, 132});
    StreamKSchedule schedule = batch.schedule(
        random.one_of({sm90::decode_attention::paged_tile, sm90::decode_attention::mla_tile}), blocks);
    const int heads_per_block = std::gcd(batch.problem.kv_heads, random.one_of({1, 2, 8}));
    const DecodeSchedule decode = DecodeSchedule::adapt(schedule, batch.problem, heads_per_block, blocks);
    ASSERT_TRUE(schedule.blocks() >= blocks - blocks / 16 && schedule.blocks() <= blocks);
    const Assignment assignment(schedule, decode);
    ASSERT_TRUE(decode.may_split() || assignment.merge_tasks.empty());
    expect_exact(batch, schedule, assignment);
  }
}

TEST(DecodeSchedule, CountsASparseBatchOfAnyLength) {
  constexpr int tokens = 1 << 20;
  AttentionProblem problem{.heads = 16, .kv_heads = 1};
  problem.tokens = problem.requests = tokens;
  EXPECT_FALSE(DecodeSchedule::can_count(problem));
  problem.kind = AttentionKind::sparse_mla;
  EXPECT_TRUE(DecodeSchedule::can_count(problem));
}

Batch equal_mla_decodes(int requests, int keys) {
  Batch batch{{.heads = 16, .kv_heads = 1, .max_keys = max_positions}};
  for (int request = 0; request < requests; ++request) batch.add(1, keys);
  return batch;
}

std::pair<StreamKSchedule, DecodeSchedule> mla_decode_schedules(const Batch& batch) {
  StreamKSchedule schedule = batch.schedule(sm90::decode_attention::mla_tile, 132);
  const DecodeSchedule decode = DecodeSchedule::adapt(schedule, batch.problem, 1, 132);
  return {schedule, decode};
}

TEST(DecodeSchedule, GivesEachBlockOneSplitOfEqualRequestsOfAnyLength) {
  for (const int requests : {16, 32, 64}) {
    for (int keys = 1000; keys < 1300; keys += 7) {
      const Batch batch = equal_mla_decodes(requests, keys);
      const auto [schedule, decode] = mla_decode_schedules(batch);
      const Assignment assignment(schedule, decode);
      expect_exact(batch, schedule, assignment);
      for (const auto& [name, splits] : assignment.splits) ASSERT_EQ(splits.size(), 128 / requests) << keys;
    }
  }
}

TEST(DecodeSchedule, RoundsNoCostWhereRequestsCannotHaveWholeBlocks) {
  for (const int requests : {15, 28, 48, 56}) {
    const Batch batch = equal_mla_decodes(requests, 11 * 32);
    const auto [schedule, decode] = mla_decode_schedules(batch);
    EXPECT_EQ(decode.cost_of(schedule, 0).total(), 11) << requests;
  }
}

TEST(DecodeSchedule, GivesEquallyLongRequestsWholeBlocks) {
  for (const int requests : {8, 32, 128, 256}) {
    const Batch batch = equal_mla_decodes(requests, 4096);
    const auto [schedule, decode] = mla_decode_schedules(batch);
    const Assignment assignment(schedule, decode);
    EXPECT_EQ(assignment.work, std::vector<int64_t>(128, int64_t{requests} * 4096 / 128));
    for (const auto& [name, splits] : assignment.splits)
      EXPECT_EQ(splits.size(), std::max(128 / requests, 1));
  }
}

/// The busiest block's work, over the mean.
double imbalance(const Batch& batch, AttentionTile tile) {
  const Assignment assignment(batch.schedule(tile, 132));
  const auto total = static_cast<double>(std::reduce(assignment.work.begin(), assignment.work.end()));
  return static_cast<double>(std::ranges::max(assignment.work)) *
         static_cast<double>(assignment.work.size()) / total;
}

TEST(StreamKSchedule, IsEven) {
  const AttentionTile paged = sm90::paged::tile_of({128, 128});
  const Batch grouped{{.heads = 32, .kv_heads = 8, .key_dim = 128, .max_keys = max_positions}};
  Batch one_long{{.heads = 128, .kv_heads = 1, .key_dim = 576, .max_keys = max_positions}};
  one_long.add(1, 500'000);
  EXPECT_LT(imbalance(one_long, sm90::mla::tile), 1.03);

  Batch ragged = grouped;
  Random random(0);
  for (int request = 0; request < 200; ++request)
    ragged.add(1, 1 + random.up_to(request % 20 == 0 ? 100'000 : 2000));
  EXPECT_LT(imbalance(ragged, paged), 1.03);

  Batch prefill = grouped;
  prefill.add(8192, 8192);
  EXPECT_LT(imbalance(prefill, paged), 1.05);
  Batch unmasked = prefill;
  unmasked.problem.causal = false;
  EXPECT_LT(imbalance(unmasked, paged), 1.02);
  prefill.problem.window = 1024;
  EXPECT_LT(imbalance(prefill, paged), 1.15);
  // Costs are estimated by one line, which fits worst where the window is half the prompt.
  prefill.problem.window = 4096;
  EXPECT_LT(imbalance(prefill, paged), 1.35);
}

TEST(StreamKSchedule, StartsAllBlocksOnALongRequestsFirstKeys) {
  Batch batch{{.heads = 32, .kv_heads = 4, .key_dim = 128, .max_keys = max_positions}};
  for (int request = 0; request < 5; ++request) batch.add(request == 3 ? 8000 : 1, 30'000);
  const StreamKSchedule schedule = batch.schedule(sm90::paged::tile_of({128, 128}), 132);
  for (int block = 0; block < schedule.blocks(); ++block) {
    const BlockStart start = start_of(schedule, block);
    Split split;
    ASSERT_TRUE(RangeIterator(schedule, block, start).next(schedule, start, split));
    EXPECT_EQ(std::tuple(split.request, split.rows.kv_head, split.keys.begin), std::tuple(3, 0, 0));
  }
  expect_exact(batch, schedule, Assignment(schedule));
}

TEST(StreamKSchedule, LeavesEqualRequestsWholeIfFewBlocksIdle) {
  Batch batch{{.heads = 128, .kv_heads = 1, .key_dim = 576, .max_keys = max_positions}};
  for (int request = 0; request < 128; ++request) batch.add(1, 4096);
  StreamKSchedule schedule = batch.schedule(sm90::mla::tile, 132);
  schedule.align_equal_requests();
  EXPECT_TRUE(Assignment(schedule).merge_tasks.empty());
  batch.lengths[5] = 2000;
  EXPECT_GT(Assignment(schedule).work.back(), 0);
}

TEST(FastDivmod, DividesAllValuesBelowTwoToThe31) {
  constexpr int limit = std::numeric_limits<int>::max();
  Random random(0);
  std::vector<int> divisors{limit, limit - 1};
  for (int divisor = 1; divisor <= 1100; ++divisor) divisors.push_back(divisor);
  for (int bit = 11; bit < 31; ++bit) {
    for (const int step : {-1, 0, 1, random.up_to((1 << bit) - 1)}) divisors.push_back((1 << bit) + step);
  }
  for (const int divisor : divisors) {
    // A multiplier's error shows first just below the largest multiples.
    const int last_multiple = limit / divisor * divisor;
    for (const int value :
         {0, divisor - 1, divisor, last_multiple - 1, last_multiple, limit, random.up_to(limit - 1)})
      ASSERT_EQ(FastDivmod(divisor).divide(value), value / divisor) << value << " / " << divisor;
  }
}

}  // namespace
}  // namespace turnout::gpu
