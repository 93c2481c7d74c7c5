// How attention's work is cut into shares, on the host.
#include "gpu/attention/scheduler/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "gpu/attention/sm90/plan.h"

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

  [[nodiscard]] Shares shares(AttentionTile tile, int blocks) const {
    return Shares::of(problem, {.query_starts = starts.data(), .kv_lens = lengths.data()}, tile, blocks);
  }

  /// By the definition, and not by the library's own arithmetic.
  [[nodiscard]] KeyRange seen_by(int request, int token) const {
    const int end = lengths[request] - (starts[request + 1] - 1 - token);
    return {problem.window > 0 ? std::max(end - problem.window, 0) : 0, std::min(end, problem.max_keys)};
  }
};

/// What the device finds by a prefix sum.
ShareStart start_of(const Shares& shares, int block) {
  int64_t total = 0;
  for (int request = 0; request < shares.request_count; ++request)
    total += shares.total_of(shares.cost_of(request));
  const int64_t share =
      shares.share_of(total, shares.request_count > 0 ? shares.total_of(shares.cost_of(0)) : 0);
  int64_t offset = share * (block / shares.team);
  const int64_t length = std::min(share, total - offset);
  for (int request = 0; request < shares.request_count; ++request) {
    const RequestCost cost = shares.cost_of(request);
    if (offset < shares.total_of(cost))
      return {.request = request, .offset = offset, .share = share, .length = length, .cost = cost};
    offset -= shares.total_of(cost);
  }
  return {.request = shares.request_count};
}

FlatStart start_of(const Shares& shares, const FlatShares& flat, int block) {
  int64_t total = 0;
  for (int request = 0; request < shares.request_count; ++request)
    total += flat.cost_of(shares, request).total();
  EXPECT_LE(total, std::numeric_limits<int>::max() / 2);
  const int share = flat.share_of(static_cast<int>(total));
  int offset = share * block;
  const int length = std::min(share, static_cast<int>(total) - offset);
  for (int request = 0; request < shares.request_count; ++request) {
    const FlatCost cost = flat.cost_of(shares, request);
    if (offset < cost.total())
      return {.request = request, .offset = offset, .share = share, .length = length, .cost = cost};
    offset -= cost.total();
  }
  return {};
}

using TileName = std::tuple<int, int, int>;

TileName name_of(const TileRows& rows) { return {rows.first_token, rows.kv_head, rows.first_row}; }

struct Schedule {
  /// In the order of their blocks, with their segments joined.
  std::map<TileName, std::vector<Piece>> pieces;
  std::map<TileName, std::vector<std::pair<int, Cut>>> cuts;
  /// Each block's keys, in whole tiles, and its pieces' overheads.
  std::vector<int64_t> work;

  /// The KV heads of each piece.
  int span = 1;

  explicit Schedule(const Shares& shares) : work(shares.blocks()) {
    for (int block = 0; block < shares.blocks(); ++block)
      add(block, ShareWalk(shares, block, start_of(shares, block)), shares);
  }

  Schedule(const Shares& shares, const FlatShares& flat) : work(shares.blocks()), span(flat.span()) {
    for (int block = 0; block < shares.blocks(); ++block)
      add(block, FlatWalk(block, start_of(shares, flat, block)), shares, flat);
  }

 private:
  void add(int block, auto walk, const Shares& shares, const auto&... flat) {
    const Cut cut = walk.cut(shares, flat...);
    if (cut.rows.count > 0) cuts[name_of(cut.rows)].emplace_back(block, cut);
    std::optional<KeyRange> segments;
    for (Piece piece; walk.next(shares, flat..., piece);) {
      EXPECT_EQ(piece.resumes, segments.has_value());
      // Costs are estimates, which a window makes rough.
      EXPECT_LE(piece.keys.end - piece.keys.begin, int64_t{shares.window > 0 ? 4 : 2} * shares.segment_keys);
      if (segments) {
        EXPECT_EQ(piece.keys.begin, segments->end);
        piece.keys.begin = segments->begin;
      }
      segments = piece.continues ? std::optional(piece.keys) : std::nullopt;
      if (piece.continues) {
        EXPECT_FALSE(piece.leads);
        continue;
      }
      EXPECT_TRUE(piece.partial < 0 || piece.partial / 2 == block);
      pieces[name_of(piece.rows)].push_back(piece);
      work[block] += shares.tile.overhead + shares.key_tiles(piece.keys) * shares.tile.keys;
    }
    EXPECT_FALSE(segments);
  }
};

/// The pieces follow each other, hold all that the rows see, and hold nothing before or after that.
void expect_keys_covered(const Batch& batch, const std::vector<Piece>& pieces) {
  const Piece& first = pieces.front();
  int next = first.keys.begin;
  for (const Piece& piece : pieces) {
    ASSERT_EQ(piece.keys.begin, next);
    ASSERT_GE(piece.keys.end, next);
    ASSERT_EQ(piece.leads, &piece == &first);
    next = piece.keys.end;
  }
  KeyRange all{std::numeric_limits<int>::max(), 0};
  for (int row = first.rows.first_row; row < first.rows.first_row + first.rows.count; ++row) {
    const int query = row / batch.problem.group();
    const int token = first.rows.first_token + query;
    ASSERT_EQ(first.first_position + query,
              batch.lengths[first.request] - batch.starts[first.request + 1] + token);
    const KeyRange seen = batch.seen_by(first.request, token);
    if (seen.begin < seen.end) all = {std::min(all.begin, seen.begin), std::max(all.end, seen.end)};
  }
  if (all.end == 0) {
    ASSERT_EQ(next, first.keys.begin);
  } else {
    ASSERT_EQ(std::pair(first.keys.begin, next), std::pair(all.begin, all.end));
  }
}

/// Every block but a tile's first has a cut, which names that tile's partial results as the merge reads them.
void expect_cuts_name_partials(const Shares& shares, const std::vector<Piece>& pieces,
                               const std::vector<std::pair<int, Cut>>& cuts) {
  ASSERT_EQ(cuts.size() + 1, pieces.size());
  ASSERT_EQ(pieces.front().partial < 0, cuts.empty());
  int part = 0;
  for (const auto& [block, cut] : cuts) {
    ++part;
    ASSERT_EQ(cut.parts, static_cast<int>(pieces.size()));
    ASSERT_EQ(cut.rows.count, pieces.front().rows.count);
    ASSERT_EQ(block, cut.first_block + part * shares.team);
    ASSERT_EQ(pieces.front().partial, 2 * cut.first_block + 1);
    ASSERT_EQ(pieces[part].partial, 2 * block);
  }
}

void expect_rows_covered(const Batch& batch, const Shares& shares, const Schedule& schedule) {
  const int heads = batch.problem.heads;
  const int group = batch.problem.group();
  std::vector<int> times(static_cast<size_t>(batch.starts.back()) * heads);
  for (const auto& [name, pieces] : schedule.pieces) {
    const TileRows& rows = pieces.front().rows;
    ASSERT_LE(rows.count, shares.tile.rows);
    for (int row = rows.first_row; row < rows.first_row + rows.count; ++row) {
      for (int kv_head = rows.kv_head; kv_head < rows.kv_head + schedule.span; ++kv_head)
        ++times.at((rows.first_token + row / group) * heads + kv_head * group + row % group);
    }
  }
  for (int row = 0; std::cmp_less(row, times.size()); ++row)
    ASSERT_EQ(times[row], row / heads >= shares.first_token && row / heads < shares.end_token ? 1 : 0) << row;
}

void expect_exact(const Batch& batch, const Shares& shares, Schedule schedule) {
  expect_rows_covered(batch, shares, schedule);
  std::set<int> partials;
  for (const auto& [name, pieces] : schedule.pieces) {
    expect_keys_covered(batch, pieces);
    expect_cuts_name_partials(shares, pieces, schedule.cuts[name]);
    for (const Piece& piece : pieces) ASSERT_TRUE(piece.partial < 0 || partials.insert(piece.partial).second);
  }
  ASSERT_EQ(schedule.cuts.size(), schedule.pieces.size());
}

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int up_to(int most) { return static_cast<int>(engine_() % (most + 1)); }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[up_to(static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

Batch random_batch(Dice& dice) {
  Batch batch;
  AttentionProblem& problem = batch.problem;
  problem.kv_heads = dice.one_of({1, 1, 2, 3, 8});
  problem.heads = problem.kv_heads * dice.one_of({1, 3, 8, 20, 128, 130});
  problem.key_dim = dice.one_of({64, 128});
  const int longest = dice.one_of({10, 300, 5000, 200'000, max_positions - 1000});
  if (longest <= 200'000) problem.dtype = DType::fp16;  // which has shorter segments
  if (dice.up_to(4) == 0) {
    problem.kind = AttentionKind::sparse_mla;
    problem.max_keys = dice.up_to(longest);
    for (int left = dice.up_to(20); left >= 0; --left) batch.add(1, problem.max_keys);
    return batch;
  }
  problem.max_keys = dice.one_of({max_positions, longest, longest / 2});
  problem.window = dice.one_of({0, 0, 1, 128, 1 + dice.up_to(longest)});
  const int most_queries = dice.one_of({1, 4, 1 + 8000 / problem.heads});
  for (int left = dice.up_to(dice.one_of({1, 4, 20})); left > 0; --left)
    batch.add(dice.up_to(most_queries), dice.up_to(longest));
  return batch;
}

TEST(Shares, CoverEachRowAndKeyOnce) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Batch batch = random_batch(dice);
    const AttentionTile tile = dice.one_of({sm90::paged::tile_of({64, 64}), sm90::paged::tile_of({256, 256}),
                                            sm90::mla::tile, sm90::indexer::tile});
    const int blocks = dice.one_of({1, 3, 7, 108, 132, 264});
    Shares shares = batch.shares(tile, blocks);
    if (seed % 2 == 0) shares.align_equal_requests();
    ASSERT_TRUE(shares.blocks() >= 1 && shares.blocks() <= blocks);
    if (dice.up_to(3) == 0) {
      shares.first_token = dice.up_to(batch.problem.tokens);
      shares.end_token = shares.first_token + dice.up_to(batch.problem.tokens - shares.first_token);
    }
    expect_exact(batch, shares, Schedule(shares));
  }
}

TEST(FlatShares, CoverEachRowAndKeyOnce) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Batch batch = random_batch(dice);
    ASSERT_TRUE(FlatShares::can_count(batch.problem));
    const int blocks = dice.one_of({1, 3, 7, 108, 132});
    Shares shares = batch.shares(
        dice.one_of({sm90::decode_attention::paged_tile, sm90::decode_attention::latent_tile}), blocks);
    const int span = std::gcd(batch.problem.kv_heads, dice.one_of({1, 2, 8}));
    const FlatShares flat = FlatShares::adopt(shares, batch.problem, span, blocks);
    ASSERT_TRUE(shares.blocks() >= blocks - blocks / 16 && shares.blocks() <= blocks);
    const Schedule schedule(shares, flat);
    ASSERT_TRUE(flat.may_cut() || schedule.cuts.empty());
    expect_exact(batch, shares, schedule);
  }
}

TEST(FlatShares, CountASparseBatchOfAnyLength) {
  constexpr int tokens = 1 << 20;
  AttentionProblem problem{.heads = 16, .kv_heads = 1};
  problem.tokens = problem.requests = tokens;
  EXPECT_FALSE(FlatShares::can_count(problem));
  problem.kind = AttentionKind::sparse_mla;
  EXPECT_TRUE(FlatShares::can_count(problem));
}

TEST(FlatShares, GiveEquallyLongRequestsWholeBlocks) {
  for (const int requests : {8, 32, 128, 256}) {
    Batch batch{{.heads = 16, .kv_heads = 1, .max_keys = max_positions}};
    for (int request = 0; request < requests; ++request) batch.add(1, 4096);
    Shares shares = batch.shares(sm90::decode_attention::latent_tile, 132);
    const FlatShares flat = FlatShares::adopt(shares, batch.problem, 1, 132);
    const Schedule schedule(shares, flat);
    EXPECT_EQ(schedule.work, std::vector<int64_t>(128, int64_t{requests} * 4096 / 128));
    for (const auto& [name, pieces] : schedule.pieces) EXPECT_EQ(pieces.size(), std::max(128 / requests, 1));
  }
}

/// The busiest block's work, over the mean.
double imbalance(const Batch& batch, AttentionTile tile) {
  const Schedule schedule(batch.shares(tile, 132));
  const auto total = static_cast<double>(std::reduce(schedule.work.begin(), schedule.work.end()));
  return static_cast<double>(std::ranges::max(schedule.work)) * static_cast<double>(schedule.work.size()) /
         total;
}

TEST(Shares, AreEven) {
  const AttentionTile paged = sm90::paged::tile_of({128, 128});
  const Batch grouped{{.heads = 32, .kv_heads = 8, .key_dim = 128, .max_keys = max_positions}};
  Batch one_long{{.heads = 128, .kv_heads = 1, .key_dim = 576, .max_keys = max_positions}};
  one_long.add(1, 500'000);
  EXPECT_LT(imbalance(one_long, sm90::mla::tile), 1.03);

  Batch ragged = grouped;
  Dice dice(0);
  for (int request = 0; request < 200; ++request)
    ragged.add(1, 1 + dice.up_to(request % 20 == 0 ? 100'000 : 2000));
  EXPECT_LT(imbalance(ragged, paged), 1.03);

  Batch prefill = grouped;
  prefill.add(8192, 8192);
  EXPECT_LT(imbalance(prefill, paged), 1.05);
  prefill.problem.window = 1024;
  EXPECT_LT(imbalance(prefill, paged), 1.15);
  // Costs are estimated by one line, which fits worst where the window is half the prompt.
  prefill.problem.window = 4096;
  EXPECT_LT(imbalance(prefill, paged), 1.35);
}

TEST(Shares, LeaveEqualRequestsWholeIfFewTeamsIdle) {
  Batch batch{{.heads = 128, .kv_heads = 1, .key_dim = 576, .max_keys = max_positions}};
  for (int request = 0; request < 128; ++request) batch.add(1, 4096);
  Shares shares = batch.shares(sm90::mla::tile, 132);
  shares.align_equal_requests();
  EXPECT_TRUE(Schedule(shares).cuts.empty());
  batch.lengths[5] = 2000;
  EXPECT_GT(Schedule(shares).work.back(), 0);
}

TEST(FastDivmod, DividesAllValuesBelowTwoToThe31) {
  constexpr int most = std::numeric_limits<int>::max();
  Dice dice(0);
  std::vector<int> divisors{most, most - 1};
  for (int divisor = 1; divisor <= 1100; ++divisor) divisors.push_back(divisor);
  for (int bit = 11; bit < 31; ++bit) {
    for (const int step : {-1, 0, 1, dice.up_to((1 << bit) - 1)}) divisors.push_back((1 << bit) + step);
  }
  for (const int divisor : divisors) {
    // A multiplier's error shows first just below the largest multiples.
    const int last_multiple = most / divisor * divisor;
    for (const int value :
         {0, divisor - 1, divisor, last_multiple - 1, last_multiple, most, dice.up_to(most - 1)})
      ASSERT_EQ(FastDivmod(divisor).divide(value), value / divisor) << value << " / " << divisor;
  }
}

}  // namespace
}  // namespace turnout::gpu
