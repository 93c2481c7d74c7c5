// The decode kernel's stream-K scheduler, which reaches its first key in a quarter of `RangeIterator`'s
// instructions. All of a request's tile groups cost the same, costs count tiles of keys in 32 bits, and there
// are no block groups: one block takes a whole tile group, of `heads_per_block` neighbouring KV heads.
#pragma once

#include <bit>
#include <limits>

#include "gpu/attention/scheduler/stream_k.h"

namespace turnout::gpu {

struct DecodeCost {
  Request request;
  int tile_groups = 0;
  int group_cost = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int total() const { return tile_groups * group_cost; }
};

struct DecodeRangeStart {
  int request = 0;
  /// The cost of that request that earlier ranges cover.
  int offset = 0;
  int range_cost = 0;
  /// 0 if there is no work left for this block.
  int length = 0;
  DecodeCost cost;
};

/// Supplements the `StreamKSchedule` that `adapt` changed.
class DecodeSchedule {
 public:
  /// Whether no sum of costs can overflow, whatever the lengths.
  static bool can_count(const AttentionProblem& problem) {
    const int64_t max_queries = problem.kind == AttentionKind::sparse_mla ? 1 : problem.tokens;
    const int64_t tile_groups = ceil_div(max_queries * problem.group(), tile_rows) * problem.kv_heads;
    return tile_groups * min_tile_cost <= max_cost(problem.requests);
  }

  /// Changes `schedule` to groups of one block, and at most `blocks` of them.
  static DecodeSchedule adapt(StreamKSchedule& schedule, const AttentionProblem& problem, int heads_per_block,
                              int blocks) {
    schedule.head_steps = problem.kv_heads / heads_per_block;
    schedule.blocks_per_group = 1;
    const int64_t tile_groups =
        int64_t{problem.requests} * schedule.head_steps * ceil_div(problem.group(), tile_rows);
    // These requests are still bound by memory with a few SMs idle, so unequal ones lose nothing by this.
    schedule.block_groups = aligned_count(tile_groups, blocks);
    DecodeSchedule decode;
    decode.head_steps_ = FastDivmod(schedule.head_steps);
    decode.blocks_ = FastDivmod(schedule.block_groups);
    decode.heads_per_block_ = heads_per_block;
    decode.max_cost_ = max_cost(problem.requests);
    // A second split costs as much as five tiles, so short lists, and equal requests, should share no range.
    const int64_t sharers = schedule.block_groups / std::max<int64_t>(tile_groups, 1);
    if (problem.has_lengths) {
      decode.cost_mask_ = min_tile_cost - 1;
      decode.short_range_cost_ = min_tile_cost;
    } else if (sharers * tile_groups == schedule.block_groups && sharers <= max_aligned_blocks &&
               std::has_single_bit<uint64_t>(sharers)) {
      decode.cost_mask_ = static_cast<int>(sharers) - 1;
    }
    decode.may_split_ = !schedule.sparse || problem.has_lengths || tile_groups % schedule.block_groups != 0;
    return decode;
  }

  [[nodiscard]] bool may_split() const { return may_split_; }
  [[nodiscard]] TURNOUT_HOST_DEVICE int heads_per_block() const { return heads_per_block_; }

  [[nodiscard]] TURNOUT_HOST_DEVICE int range_cost_of(int total) const {
    const int even = blocks_.divide(total + blocks_.value() - 1);
    if (even <= min_range_cost) return min_range_cost;
    return even > short_range_cost_ ? even : short_range_cost_;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE DecodeCost cost_of(const StreamKSchedule& schedule, int index) const {
    const Request request = schedule.request_at(index);
    const int rows = request.queries * schedule.gqa_group.value();
    if (rows == 0) return {request};
    const int tile_groups = (rows + tile_rows - 1) / tile_rows * head_steps_.value();
    const int tiles =
        schedule.key_tiles({visible_keys(request.first_position, schedule.window, schedule.max_keys).begin,
                            visible_keys(schedule.requests.position_of(request, request.queries - 1),
                                         schedule.window, schedule.max_keys)
                                .end});
    const int group_cost = ((tiles > min_tile_cost ? tiles : min_tile_cost) + cost_mask_) & ~cost_mask_;
    return {request, tile_groups,
            int64_t{tile_groups} * group_cost <= max_cost_ ? group_cost : max_cost_ / tile_groups};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE TileRows rows_of(const StreamKSchedule& schedule, const Request& request,
                                                     int tile_group) const {
    const int row_tile = head_steps_.divide(tile_group);
    const int first_row = row_tile * tile_rows;
    return {request.first_token, first_row,
            clamped(request.queries * schedule.gqa_group.value() - first_row, 0, tile_rows),
            (tile_group - row_tile * head_steps_.value()) * heads_per_block_};
  }

  static constexpr int tile_rows = 16;

 private:
  /// However few its keys, a tile waits for its block table, its queries and its keys in turn.
  static constexpr int min_tile_cost = 4;
  /// A shorter range would cost more to merge than it saves.
  static constexpr int min_range_cost = 2;
  /// Among more blocks, rounding a tile group's cost would leave some idle.
  static constexpr int max_aligned_blocks = 8;

  /// The cap on one request's cost. Half of an int's range is left for rounding up.
  static int max_cost(int requests) { return std::numeric_limits<int>::max() / 2 / std::max(requests, 1); }

  FastDivmod head_steps_;
  FastDivmod blocks_;
  int heads_per_block_ = 1;
  int max_cost_ = 0;
  /// Costs are rounded up to clear these bits.
  int cost_mask_ = 0;
  /// A range that costs more than `min_range_cost` is rounded up to this.
  int short_range_cost_ = 0;
  bool may_split_ = true;
};

/// Yields one block's splits, in order. Each names the first of the block's KV heads.
class DecodeRangeIterator {
 public:
  TURNOUT_HOST_DEVICE DecodeRangeIterator(int block, const DecodeRangeStart& start)
      : block_(block), left_(start) {
    if (start.length == 0 || start.offset < start.cost.group_cost) return;
    tile_group_ = start.offset / start.cost.group_cost;
    left_.offset -= tile_group_ * start.cost.group_cost;
  }

  /// Valid before the first `next`.
  [[nodiscard]] TURNOUT_HOST_DEVICE MergeTask merge_task(const StreamKSchedule& schedule,
                                                         const DecodeSchedule& decode) const {
    if (left_.length == 0 || left_.offset == 0) return {};
    const int before = ceil_div(left_.offset, left_.range_cost);
    return {decode.rows_of(schedule, left_.cost.request, tile_group_), block_ - before,
            before + ceil_div(left_.cost.group_cost - left_.offset, left_.range_cost)};
  }

  /// Returns false at the end of the range.
  TURNOUT_HOST_DEVICE bool next(const StreamKSchedule& schedule, const DecodeSchedule& decode, Split& split) {
    if (left_.length == 0) return false;
    for (; tile_group_ == left_.cost.tile_groups; tile_group_ = 0)
      left_.cost = decode.cost_of(schedule, ++left_.request);
    const int from = left_.offset;
    const int to = clamped(from + left_.length, 0, left_.cost.group_cost);
    const bool ends = to == left_.cost.group_cost;
    split.rows = decode.rows_of(schedule, left_.cost.request, tile_group_);
    const KeyRange keys =
        schedule.keys_of(left_.cost.request, split.rows.first_row, split.rows.first_row + split.rows.count);
    const auto key_at = [&](int tiles) {
      return clamped(keys.begin + tiles * schedule.tile.keys, 0, keys.end);
    };
    split.request = left_.request;
    split.first_position = left_.cost.request.first_position;
    split.keys = {key_at(from) + segmented_, ends ? keys.end : key_at(to)};
    split.partial = from == 0 && ends ? -1 : 2 * block_ + (from == 0 ? 1 : 0);
    split.resumes = segmented_ > 0;
    // Segments go by keys and not by cost, which may have been capped.
    split.continues = split.keys.end - split.keys.begin > schedule.segment_keys;
    split.is_first = from == 0 && !split.continues;
    if (split.continues) {
      split.keys.end = split.keys.begin + schedule.segment_keys;
      segmented_ += schedule.segment_keys;
      return true;
    }
    left_.length -= to - from;
    left_.offset = 0;
    segmented_ = 0;
    ++tile_group_;
    return true;
  }

 private:
  int block_;
  /// What is left of the range. Its offset counts within `tile_group_`.
  DecodeRangeStart left_;
  int tile_group_ = 0;
  /// The keys of this split that its earlier segments cover.
  int segmented_ = 0;
};

}  // namespace turnout::gpu
