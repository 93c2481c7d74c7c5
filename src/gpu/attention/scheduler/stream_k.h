// Attention's stream-K scheduler. docs/internals/attention.md has a diagram.
//
// A request's query rows (tokens x the heads of one KV head) are divided into tiles. A block group works on
// one tile group at a time, a tile for each block: tiles of one KV head, whose keys L2 then serves to all but
// one, or the same tile of neighbouring KV heads, whose keys are adjacent. The tile groups of all requests
// lie end to end, each as long as its estimated cost, and each block group takes an equal range. Only a
// range's first and last tile can be split, so a block has at most two partial results.
//
// Ranges that lie far apart read different keys, and a long request's outgrow L2. So most of a long request
// is done first, in rounds: each block group takes one pair of tile groups, and all start at the same key.
//
// Under `batch_invariant` a tile is cut only where a segment of `SegmentGrid` starts, and each segment is a
// split.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/calls/attention.h"
#include "gpu/attention/scheduler/segment_grid.h"
#include "gpu/runtime/aligned_count.h"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu {

/// A kernel's tile. `rows` and `keys` are powers of two or multiples of 64. Costs are counted in keys.
struct AttentionTile {
  int rows = 0;
  int keys = 0;
  /// The cost of a tile's prologue and epilogue.
  int overhead = 0;
  /// A shorter range would cost more to merge than it saves.
  int min_range_cost = 0;
};

/// Above the cost of any tile group.
inline constexpr int max_tile_cost = 2 * max_positions;

/// A split with more keys than this is accumulated in segments.
inline int segment_keys_of(const AttentionProblem& problem) {
  const int keys = 1 << max_segment_bits(problem.dtype);
  return problem.max_keys > keys ? keys : max_tile_cost;
}

inline bool may_have_segments(const AttentionProblem& problem) {
  if (problem.batch_invariant) return SegmentGrid::of(problem).count_below(problem.max_keys) > 1;
  return segment_keys_of(problem) < max_tile_cost;
}

/// The query rows of a tile. Row r of a request belongs to token `first_token + r / gqa_group`.
struct TileRows {
  int first_token = 0;
  int first_row = 0;
  int count = 0;
  int kv_head = 0;
};

/// Under `batch_invariant`, a split's place among the segments that one block folds in turn.
enum class Fold : uint8_t { none, first, middle, last };

/// Which calls a kernel is compiled for: those without `batch_invariant`, those with it, or both.
enum class Invariance : uint8_t { never, always, optional };

/// A tile of rows, and those of its keys that fall in one block's range. That may be all of them.
struct Split {
  TileRows rows;
  int request = 0;
  /// The position of `rows.first_token`. Without the causal mask that is the last key's, so the mainloops'
  /// causal mask hides nothing that `keys` holds, and they need no other.
  int first_position = 0;
  KeyRange keys;
  /// Its index in `Partials`, or -1 if it has all the keys and so writes the output.
  int partial = -1;
  /// True for the tile's first split, which alone adds the attention sink.
  bool is_first = false;
  /// Whether another segment of this split follows, and whether one came before. Only the last segment stores
  /// a result, and only it can have `is_first`.
  bool continues = false;
  bool resumes = false;
  Fold fold = Fold::none;
};

/// The tile that a block's range starts inside. Its partial results are the second of `first_block`, then the
/// first of every `blocks_per_group`-th block after that.
struct MergeTask {
  /// `rows.count` is 0 if the range starts at the start of a tile.
  TileRows rows;
  int first_block = 0;
  int splits = 0;
};

/// Tile group i of each KV head of a request costs `base + i * slope`, as the causal mask makes it. They lie
/// head after head, in pairs that all cost the same: the last with the first, and so on inwards. An index
/// counts them in that order.
struct RequestCost {
  Request request;
  /// Of each KV head.
  int tile_groups = 0;
  int base = 0;
  int slope = 0;
  /// The indices below this are done in rounds.
  int in_rounds = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int of(int tile_group) const { return base + tile_group * slope; }
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t of_pair() const { return int64_t{base} + of(tile_groups - 1); }

  [[nodiscard]] TURNOUT_HOST_DEVICE int head_step_at(int index) const {
    return tile_groups == 1 ? index : index / tile_groups;
  }

  /// With an odd count, the middle tile groups of two heads make a pair.
  [[nodiscard]] TURNOUT_HOST_DEVICE int tile_group_at(int index) const {
    const int head_start = head_step_at(index) * tile_groups;
    const int place = index - head_start - (head_start & 1);
    if (place < 0) return tile_groups / 2;
    return (place & 1) != 0 ? place / 2 : tile_groups - 1 - place / 2;
  }
};

/// The part of a schedule that the host can know. Only the device has the lengths.
struct StreamKSchedule {
  Requests requests;
  int request_count = 0;
  int tokens = 0;
  /// Only these tokens are worked on.
  int first_token = 0;
  int end_token = 0;
  /// The number of KV heads, divided by those in a tile group.
  int head_steps = 0;
  FastDivmod gqa_group;
  int window = 0;
  int max_keys = 0;
  /// Each token is a request that sees `max_keys` keys, or with lengths, `extra_start` and its length.
  bool sparse = false;
  AttentionTile tile;
  FastDivmod tile_keys;
  FastDivmod tile_group_rows;
  /// A power of two.
  int blocks_per_group = 1;
  bool across_heads = false;
  int block_groups = 0;
  /// Replaces `block_groups` if all requests cost the same.
  int aligned_block_groups = 0;
  int segment_keys = max_tile_cost;
  int extra_start = 0;
  /// If not negative, short and equal requests are each split 2 to this power ways.
  int short_split_bits = -1;
  bool batch_invariant = false;
  SegmentGrid grid = {};
  /// Of `spread_segments_of`. If it is 0, one block takes all of a batch-invariant tile.
  int spread_segments = 0;

  /// For at most `blocks` blocks, which should all be resident.
  static StreamKSchedule of(const AttentionProblem& problem, const Requests& requests, AttentionTile tile,
                            int blocks) {
    const int row_blocks = row_blocks_for(problem, tile, blocks);
    // On an H100, groups of 8 read heads of 64 4.5% faster than groups of 4, though four SMs then idle.
    const int head_blocks =
        row_blocks > 1 ? 1 : std::gcd(problem.kv_heads, group_size(problem.key_dim > 64 ? 4 : 8, blocks));
    const int blocks_per_group = row_blocks * head_blocks;
    return {requests,
            problem.requests,
            problem.tokens,
            0,
            problem.tokens,
            problem.kv_heads / head_blocks,
            FastDivmod(problem.group()),
            problem.window,
            problem.max_keys,
            problem.kind == AttentionKind::sparse_mla,
            tile,
            FastDivmod(tile.keys),
            FastDivmod(row_blocks * tile.rows),
            blocks_per_group,
            head_blocks > 1,
            blocks / blocks_per_group,
            blocks / blocks_per_group,
            segment_keys_of(problem),
            problem.extra_start,
            -1,
            problem.batch_invariant,
            SegmentGrid::of(problem),
            spread_segments_of(problem, blocks * tile.rows)};
  }

  /// Whether the requests average one tile group for each KV head, and so read each key once.
  [[nodiscard]] bool is_decode() const {
    return int64_t{tokens} * gqa_group.value() <= int64_t{request_count} * tile_group_rows.value();
  }

  /// For `explain`.
  [[nodiscard]] const char* merge_text() const {
    if (!batch_invariant) return "; merge the split tiles";
    return spread_segments > 0 ? "; fold each tile's stored segments in order"
                               : ", with each tile whole in one block";
  }

  /// Lets a few block groups idle where equal requests then need no splits, which would cost more.
  void align_equal_requests() {
    constexpr int max_tile_groups_each = 4;
    const int64_t tile_groups = int64_t{request_count} * head_steps;
    if (is_decode() && tile_groups <= max_tile_groups_each * block_groups)
      aligned_block_groups = aligned_count(tile_groups, block_groups);
  }

  /// Lets up to half the block groups idle where the requests are equal and so short that a range which
  /// crossed from one to the next would cost more.
  void align_short_requests() {
    if (request_count > 0 && request_count <= block_groups)
      short_split_bits = std::bit_width<unsigned>(std::min(block_groups / request_count, tile.keys)) - 1;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE bool is_invariant(Invariance built) const {
    return built == Invariance::always ||
           (built == Invariance::optional && __builtin_expect(batch_invariant, 0));
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int blocks() const { return blocks_per_group * block_groups; }

  /// The length of each range, from the cost of all requests and that of the first.
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t range_cost_of(int64_t total, int64_t first_total) const {
    // What a second split costs a range.
    constexpr int crossing_tiles = 3;
    const bool equal = static_cast<uint64_t>(first_total) * request_count == static_cast<uint64_t>(total);
    int64_t even = ceil_div(total, equal ? aligned_block_groups : block_groups);
    if (equal && short_split_bits >= 0) {
      const int64_t aligned = (first_total + (1 << short_split_bits) - 1) >> short_split_bits;
      if (aligned <= even + crossing_tiles * tile.keys) even = aligned;
      // Partial results and their merge take longer than so few tiles do.
      const int unsplit_tiles = short_split_bits == 1 ? 5 : 4;
      if (first_total <= unsplit_tiles * tile.keys) even = first_total;
    }
    return even > tile.min_range_cost ? even : tile.min_range_cost;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int key_tiles(KeyRange keys) const {
    return tile_keys.divide(keys.end - keys.begin + tile.keys - 1);
  }

  /// The row of `Partials` at which a spread segment of `rows` starts.
  [[nodiscard]] TURNOUT_HOST_DEVICE int spread_row(const TileRows& rows, int segment) const {
    return ((rows.kv_head * spread_segments + segment) * tokens + rows.first_token) * gqa_group.value() +
           rows.first_row;
  }

  /// The keys that any of a request's rows from `first_row` up to `end_row` sees.
  [[nodiscard]] TURNOUT_HOST_DEVICE KeyRange keys_of(const Request& request, int first_row,
                                                     int end_row) const {
    const int last_key = requests.last_key(requests.position_of(request, gqa_group.divide(end_row - 1)));
    return {visible_keys(requests.position_of(request, gqa_group.divide(first_row)), window, max_keys).begin,
            visible_keys(last_key, window, max_keys).end};
  }

  /// No key before this is read. A batch-invariant split starts at a multiple of `tile.keys`, and so may
  /// start before its window.
  [[nodiscard]] TURNOUT_HOST_DEVICE int first_key_of(const Split& split) const {
    return window > 0 ? split.first_position + gqa_group.divide(split.rows.first_row) + 1 - window : 0;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE Request request_at(int index) const {
    if (!sparse) return requests.at(index, tokens);
    if (requests.kv_lens == nullptr) return {index, 1, max_keys - 1};
    return {index, 1, extra_start + clamped(requests.kv_lens[index], 0, max_keys - extra_start) - 1};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE RequestCost cost_of(int index) const {
    const Request whole = request_at(index);
    const int first = clamped(whole.first_token, first_token, end_token);
    const Request request{first, clamped(whole.first_token + whole.queries, first, end_token) - first,
                          requests.position_of(whole, first - whole.first_token)};
    const int rows = request.queries * gqa_group.value();
    if (rows == 0) return {request};
    const int tile_groups = tile_group_rows.divide(rows + tile_group_rows.value() - 1);
    const auto cost = [&](int tile_group) {
      const int first_row = tile_group * tile_group_rows.value();
      return tile.overhead +
             tile.keys * key_tiles(keys_of(request, first_row, clamped(first_row + tile.rows, 0, rows)));
    };
    const int last = cost(tile_groups - 1);
    if (tile_groups == 1) return {request, 1, last};
    // Only one request can have most of the tokens.
    const int round = 2 * block_groups;
    const int in_rounds =
        request.queries > (end_token - first_token) / 2 ? tile_groups * head_steps / round * round : 0;
    if (window > 0 && request.first_position + request.queries / 2 >= window)
      return {request, tile_groups, last, 0, in_rounds};
    const int base = cost(0);
    return {request, tile_groups, base, last > base ? (last - base) / (tile_groups - 1) : 0, in_rounds};
  }

  /// Of what the rounds leave.
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t total_of(const RequestCost& cost) const {
    return cost.of_pair() * (cost.tile_groups * head_steps - cost.in_rounds) / 2;
  }

 private:
  static int group_size(int wanted, int blocks) {
    return static_cast<int>(std::bit_floor<unsigned>(std::min(wanted, blocks)));
  }

  /// A block with no tile idles, so a group is as large as one token fills, unless requests are long.
  static int row_blocks_for(const AttentionProblem& problem, AttentionTile tile, int blocks) {
    constexpr int long_request_tiles = 32;
    const int64_t rows = int64_t{problem.tokens} * problem.group();
    const bool long_requests = problem.kind != AttentionKind::sparse_mla &&
                               rows >= int64_t{problem.requests} * long_request_tiles * tile.rows;
    return long_requests ? group_size(4, blocks)
                         : std::gcd(ceil_div(problem.group(), tile.rows), group_size(4, blocks));
  }
};

/// The token and the query head of one row of a tile.
struct QueryRow {
  /// The token, counted from the start of its request.
  int query;
  int head;

  TURNOUT_HOST_DEVICE QueryRow(const StreamKSchedule& schedule, const TileRows& rows, int row)
      : query(schedule.gqa_group.divide(rows.first_row + row)),
        head((rows.kv_head - query) * schedule.gqa_group.value() + rows.first_row + row) {}
};

/// Where a block group's range starts.
struct RangeStart {
  int request = 0;
  RequestCost cost;
  /// The first tile group, and how much of its cost earlier ranges cover.
  int index = 0;
  int covered = 0;
  /// Capped at `max_tile_cost`, to fit 32 bits.
  int range_cost = 0;
  /// Less than a range for the last group, so that it skips the empty requests that pad a batch. 0 if there
  /// is no work left for this group.
  int64_t length = 0;

  /// Earlier ranges cover `offset` of the request's cost.
  static TURNOUT_HOST_DEVICE RangeStart of(int request, const RequestCost& cost, int64_t offset,
                                           int64_t range_cost, int64_t length) {
    const int64_t pairs = offset < cost.of_pair() ? 0 : offset / cost.of_pair();
    const int index = cost.in_rounds + 2 * static_cast<int>(pairs);
    const int64_t in_pair = offset - pairs * cost.of_pair();
    const int first = cost.of(cost.tile_group_at(index));
    return {request,
            cost,
            in_pair < first ? index : index + 1,
            static_cast<int>(in_pair < first ? in_pair : in_pair - first),
            static_cast<int>(range_cost < max_tile_cost ? range_cost : max_tile_cost),
            length};
  }
};

/// All that a block learns from the whole batch.
struct BlockStart {
  RangeStart range;
  /// The request that has rounds, or -1.
  int long_request = -1;
};

/// Yields one block's splits, in order: those of the rounds, and then its range's.
class RangeIterator {
 public:
  TURNOUT_HOST_DEVICE RangeIterator(const StreamKSchedule& schedule, int block, const BlockStart& start)
      : block_(block), request_(start.long_request) {
    if (request_ < 0) return;
    cost_ = schedule.cost_of(request_);
    // As at the end of a round before the first.
    index_ = 2 * (block / schedule.blocks_per_group - schedule.block_groups + 1);
  }

  /// A batch-invariant schedule has none.
  static TURNOUT_HOST_DEVICE MergeTask merge_task(const StreamKSchedule& schedule, int block,
                                                  const BlockStart& start) {
    RangeIterator at(schedule, block, {});
    at.enter(start.range);
    if (at.covered_ == 0) return {};
    const int range_cost = start.range.range_cost;
    const int tile_group = at.cost_.tile_group_at(at.index_);
    const int before = ceil_div(at.covered_, range_cost);
    return {at.rows(schedule, tile_group), block - before * schedule.blocks_per_group,
            before + ceil_div(at.cost_.of(tile_group) - at.covered_, range_cost)};
  }

  /// Returns false at the end of the range.
  template <bool MaySegment = true, Invariance Built = Invariance::never>
  TURNOUT_HOST_DEVICE bool next(const StreamKSchedule& schedule, const BlockStart& start, Split& split) {
    while (left_ > 0 || next_round(schedule, start)) {
      if (index_ == cost_.tile_groups * schedule.head_steps) {
        if (++request_ == schedule.request_count) break;
        cost_ = schedule.cost_of(request_);
        index_ = cost_.in_rounds;
        continue;
      }
      const int tile_group = cost_.tile_group_at(index_);
      const int cost = cost_.of(tile_group);
      if (schedule.is_invariant(Built)) {
        if (take_segment(schedule, tile_group, cost, split)) return true;
        continue;
      }
      const int from = covered_;
      const int first = from - segmented_;
      split.resumes = first < from;
      const int end = left_ < cost - from ? from + static_cast<int>(left_) : cost;
      split.continues = MaySegment && end - from > schedule.segment_keys;
      const int to = split.continues ? from + schedule.segment_keys : end;
      split.rows = rows(schedule, tile_group);
      left_ -= to - from;
      covered_ = split.continues ? to : 0;
      segmented_ = split.continues ? to - first : 0;
      index_ += split.continues ? 0 : 1;
      if (split.rows.count == 0) continue;
      const KeyRange keys =
          schedule.keys_of(cost_.request, split.rows.first_row, split.rows.first_row + split.rows.count);
      split.request = request_;
      split.first_position = cost_.request.first_position;
      split.keys = {key_at(schedule, keys, from, cost), key_at(schedule, keys, to, cost)};
      split.is_first = first == 0 && !split.continues;
      split.partial = first == 0 && to == cost ? -1 : 2 * block_ + (split.is_first ? 1 : 0);
      return true;
    }
    return false;
  }

  /// Whether the next split has the rows of the last.
  [[nodiscard]] TURNOUT_HOST_DEVICE bool is_within_tile() const { return segmented_ > 0; }

 private:
  /// Under `batch_invariant`. Returns false if the range has no segment of this tile.
  TURNOUT_HOST_DEVICE bool take_segment(const StreamKSchedule& schedule, int tile_group, int cost,
                                        Split& split) {
    const int to = left_ < cost - covered_ ? covered_ + static_cast<int>(left_) : cost;
    split.rows = rows(schedule, tile_group);
    split.request = request_;
    split.first_position = cost_.request.first_position;
    const KeyRange keys =
        schedule.keys_of(cost_.request, split.rows.first_row, split.rows.first_row + split.rows.count);
    const int segment = segmented_ > 0 ? segmented_ : segment_at(schedule, keys, covered_, cost);
    const int end = split.rows.count > 0 ? segment_at(schedule, keys, to, cost) : 0;
    segmented_ = schedule.grid.after(segment, keys.begin);
    const bool ends = segmented_ >= end;
    split.keys = schedule.grid.part_of(keys, segment);
    split.keys.begin &= -schedule.tile.keys;
    split.is_first = segment == 0;
    split.continues = split.resumes = false;
    split.fold = Fold::none;
    if (schedule.spread_segments > 0) {
      split.partial = segment < end ? schedule.spread_row(split.rows, segment) : -1;
    } else {
      split.fold =
          ends ? (split.is_first ? Fold::none : Fold::last) : (split.is_first ? Fold::first : Fold::middle);
      split.partial = split.fold == Fold::none ? -1 : block_ * schedule.tile.rows;
    }
    if (ends) {
      left_ -= to - covered_;
      covered_ = segmented_ = 0;
      ++index_;
    }
    return segment < end;
  }

  /// The first of a tile's segments that is left once `spent` of its `cost` is spent. A segment, or a tile
  /// that is not spread, goes to the range that has its middle.
  static TURNOUT_HOST_DEVICE int segment_at(const StreamKSchedule& schedule, KeyRange keys, int spent,
                                            int cost) {
    if (spent == 0) return 0;
    const int count = schedule.grid.count_below(keys.end);
    if (spent == cost || schedule.spread_segments == 0) return 2 * spent > cost ? count : 0;
    const float fraction = static_cast<float>(spent) / static_cast<float>(cost);
    const int key = keys.begin + static_cast<int>(fraction * static_cast<float>(keys.end - keys.begin));
    const int segment = schedule.grid.index_of(key);
    const KeyRange part = schedule.grid.part_of(keys, segment);
    return clamped(2 * key > part.begin + part.end ? segment + 1 : segment, 0, count);
  }

  /// After the last round, it enters the range. Returns whether there is any work left.
  TURNOUT_HOST_DEVICE bool next_round(const StreamKSchedule& schedule, const BlockStart& start) {
    if (index_ > cost_.in_rounds) return false;
    index_ += 2 * (schedule.block_groups - 1);
    left_ = cost_.of_pair();
    if (index_ >= cost_.in_rounds) enter(start.range);
    return left_ > 0;
  }

  TURNOUT_HOST_DEVICE void enter(const RangeStart& range) {
    left_ = range.length;
    if (left_ == 0) return;
    request_ = range.request;
    cost_ = range.cost;
    index_ = range.index;
    covered_ = range.covered;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE TileRows rows(const StreamKSchedule& schedule, int tile_group) const {
    // A later tile sees more keys, so the blocks swap places within a pair.
    const int member = (block_ ^ -(index_ & 1)) & (schedule.blocks_per_group - 1);
    const int head_step = cost_.head_step_at(index_);
    const int first_row = tile_group * schedule.tile_group_rows.value() +
                          (schedule.across_heads ? 0 : member * schedule.tile.rows);
    return {cost_.request.first_token, first_row,
            clamped(cost_.request.queries * schedule.gqa_group.value() - first_row, 0, schedule.tile.rows),
            schedule.across_heads ? head_step * schedule.blocks_per_group + member : head_step};
  }

  /// The key at which a tile is split once `spent` of its `cost` is spent. The overhead is spent first.
  static TURNOUT_HOST_DEVICE int key_at(const StreamKSchedule& schedule, KeyRange keys, int spent, int cost) {
    if (spent == cost) return keys.end;
    if (spent <= schedule.tile.overhead) return keys.begin;
    const float fraction = static_cast<float>(spent - schedule.tile.overhead) /
                           static_cast<float>(cost - schedule.tile.overhead);
    // Just short of a half, since equal ranges often end on halves, which must all round the same way.
    const int tiles = static_cast<int>(fmaf(fraction, static_cast<float>(schedule.key_tiles(keys)), 0.49F));
    return clamped(keys.begin + tiles * schedule.tile.keys, keys.begin, keys.end);
  }

  int block_;
  int request_;
  /// Of the round, or of the range.
  int64_t left_ = 0;
  RequestCost cost_;
  int index_ = 0;
  /// How much of the current tile group's cost is covered, and how much of that by this block's own segments.
  /// Under `batch_invariant`: how much earlier ranges cover, and the next segment unless it is the block's
  /// first.
  int covered_ = 0;
  int segmented_ = 0;
};

}  // namespace turnout::gpu
