// Where `batch_invariant` cuts a request's keys. The cuts are at fixed positions, so that no batch moves
// them.
#pragma once

#include "base/calls/attention.h"

namespace turnout::gpu {

/// The tensor cores truncate as they accumulate, so values of one sign lose about 2^-28 of their sum for each
/// key: 5e-3 over 2^20 keys, on an H100. A block accumulates at most 2 to this power keys at once.
constexpr int max_segment_bits(DType dtype) { return dtype == DType::fp16 ? 14 : 18; }

/// The first eight segments have 2^`min_bits` keys. After every four more their length doubles, up to
/// 2^`max_bits`. So a long request has enough of them for several blocks, and few enough to store.
struct SegmentGrid {
  static constexpr int per_length = 4;
  /// One such segment holds every position.
  static constexpr int whole_bits = 29;

  int min_bits = whole_bits;
  int max_bits = whole_bits;

  /// It follows from the layer alone, and not from the batch or its block table.
  static SegmentGrid of(const AttentionProblem& problem);

  [[nodiscard]] TURNOUT_HOST_DEVICE int index_of(int position) const {
    const int exponent = (__builtin_bit_cast(int, static_cast<float>(position >> min_bits)) >> 23) - 127;
    const int doublings = clamped(exponent - 2, 0, max_bits - min_bits);
    return (position >> (min_bits + doublings)) + per_length * doublings;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int start_of(int index) const {
    const int doublings = clamped(index / per_length - 1, 0, max_bits - min_bits);
    return (index - per_length * doublings) << (min_bits + doublings);
  }

  /// The segments that hold the positions below `end`. The first always counts, since it has the sink.
  [[nodiscard]] TURNOUT_HOST_DEVICE int count_below(int end) const {
    return end > 0 ? index_of(end - 1) + 1 : 1;
  }

  /// The segment to take after `index`, which skips those before a window that starts at `first_key`.
  [[nodiscard]] TURNOUT_HOST_DEVICE int after(int index, int first_key) const {
    const int first = index_of(first_key);
    return index < first ? first : index + 1;
  }

  /// It may be empty.
  [[nodiscard]] TURNOUT_HOST_DEVICE KeyRange part_of(KeyRange keys, int index) const {
    const int end = clamped(start_of(index + 1), 0, keys.end);
    return {clamped(keys.begin, clamped(start_of(index), 0, end), end), end};
  }
};

/// A batch with too few query rows to fill the card *spreads* its tiles' segments over the blocks, and stores
/// each one's result. This is the most rows, of one segment each, that a batch up to this size stores.
int64_t max_spread_rows(const AttentionProblem& problem, int card_rows);

/// The segments that each query row has room for, or 0 if this batch does not spread them.
int spread_segments_of(const AttentionProblem& problem, int card_rows);

}  // namespace turnout::gpu
