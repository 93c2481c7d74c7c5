// The slow path of every attention kernel: one warp works out some rows of a piece again, in plain fp32, over
// all its segments.
//
// On the tensor cores every row of a tile meets every value, and a masked key's weight of 0 does not stop a
// NaN or an infinity. Here a row reads only the keys that it sees. Every loop's bounds are `uniform`, or
// ptxas would take the caller's loops to diverge too.
#pragma once

#include "gpu/attention/arguments.h"
#include "gpu/attention/item.cuh"
#include "gpu/attention/key_place.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

class Recomputation {
 public:
  /// For up to 256 `columns` from `first_column` on.
  __device__ __forceinline__ Recomputation(const AttentionArguments& arguments, const Piece& piece,
                                           int first_key, int first_column, int columns)
      : arguments_(arguments),
        problem_(arguments.problem),
        piece_(piece),
        keys_{uniform(first_key), uniform(piece.keys.end)},
        lane_(reread_thread_index() % warp_size),
        column_(first_column + 8 * lane_),
        has_columns_(8 * lane_ < columns && column_ < problem_.value_dim) {}

  /// For a warp that has stored the 16 rows from `first_row` on, and found that some are not finite.
  __device__ __forceinline__ void run(int first_row) const {
    first_row = uniform(first_row);
    const int end_row = uniform(min(first_row + 16, piece_.rows.count));
    if (end_row <= first_row) return;
    if (!may_overflow() && !masks_a_bad_value({keys_seen(end_row - 1).begin, keys_seen(first_row).end}))
      return;
    sync_wave();
#pragma unroll 1
    for (int row = first_row; row < end_row; ++row) recompute(row);
  }

 private:
  /// fp16 may not hold that cache's keys. Only then can a log-sum-exp be spoiled too.
  [[nodiscard]] __device__ bool may_overflow() const {
    return problem_.format == CacheFormat::e4m3_groups && problem_.dtype == DType::fp16;
  }

  [[nodiscard]] __device__ KeyRange keys_seen(int row) const {
    const KeyRange seen = arguments_.shares.keys_of(
        {0, 0, piece_.first_position}, piece_.rows.first_row + row, piece_.rows.first_row + row + 1);
    return {max(uniform(seen.begin), keys_.begin), min(uniform(seen.end), keys_.end)};
  }

  [[nodiscard]] __device__ KeyPlace place_of(int position) const {
    return key_place(problem_, position,
                     arguments_.shares.requests.pages_of(piece_.request)[key_entry(problem_, position)]);
  }

  [[nodiscard]] __device__ __forceinline__ Fp32x8 cached(const PagedRows& rows, KeyPlace place,
                                                         int column) const {
    const uint8_t* row = rows.row(place.page, place.offset, piece_.rows.kv_head);
    const bool grouped = problem_.format == CacheFormat::e4m3_groups;
    if (problem_.format == CacheFormat::plain || (grouped && column >= GroupedRow::latent)) {
      const int offset = 2 * column + (grouped ? GroupedRow::rope_offset - 2 * GroupedRow::latent : 0);
      return {*reinterpret_cast<const uint4*>(row + offset), grouped ? DType::bf16 : problem_.dtype};
    }
    return {*reinterpret_cast<const uint2*>(row + column),
            grouped
                ? reinterpret_cast<const float*>(row + GroupedRow::scales_offset)[column / GroupedRow::group]
                : 1.0F};
  }

  [[nodiscard]] __device__ __forceinline__ Fp32x8 own_values(KeyPlace place) const {
    return has_columns_ && place.page >= 0 ? cached(arguments_.values, place, column_) : Fp32x8();
  }

  /// If not, the rows owe their state to keys that they see.
  [[nodiscard]] __device__ __forceinline__ bool masks_a_bad_value(KeyRange seen_by_all) const {
#pragma unroll 1
    for (int position = keys_.begin; position < keys_.end; ++position) {
      if (position >= seen_by_all.begin && position < seen_by_all.end) {
        position = seen_by_all.end - 1;
      } else if (any_in_wave(own_values(place_of(position)).finite_count() < 8)) {
        return true;
      }
    }
    return false;
  }

  /// In base 2.
  [[nodiscard]] __device__ __forceinline__ float score_of(const uint8_t* query, KeyPlace place) const {
    if (place.page < 0) return -INFINITY;
    float score = 0;
#pragma unroll 1
    for (int column = 0; column < problem_.key_dim; column += 8) {
      score += Fp32x8(*reinterpret_cast<const uint4*>(query + 2 * column), problem_.dtype)
                   .dot(cached(arguments_.keys, place, column));
    }
    score *= arguments_.scale * arguments_.key_scale.of(piece_.rows.kv_head);
    if (problem_.softcap > 0) score = problem_.softcap * tanhf(score * fast_reciprocal(problem_.softcap));
    return score * log2_e;
  }

  /// A lane scores one of 32 keys, then adds its columns of them all. It starts at the row's own key, and
  /// stops once nothing is finite, so that a request of NaN is soon over.
  __device__ __forceinline__ void recompute(int row) const {
    const QueryRow at(arguments_.shares, piece_.rows, row);
    const uint8_t* query = arguments_.q.row(piece_.rows.first_token + at.query, at.head);
    const KeyRange seen = keys_seen(row);
    const bool has_sink = piece_.leads && arguments_.sinks.data != nullptr;
    const float sink =
        has_sink ? min_nan(float_of(arguments_.sinks, 0, at.head) * log2_e, -lowest_score) : -INFINITY;
    float largest = fmaxf(sink, lowest_score);
    float total = fast_exp2(sink - largest);
    Fp32x8 sums;
#pragma unroll 1
    for (int end = seen.end; end > seen.begin; end -= warp_size) {
      const int position = end - 1 - lane_;
      const KeyPlace place = position >= seen.begin ? place_of(position) : KeyPlace{-1, 0};
      const float score = score_of(query, place);
      const float raised = fmaxf(largest, max_over_lanes<1, warp_size>(score));
      const float weight = fast_exp2(score - raised);
      Fp32x8 more;
#pragma unroll 1
      for (int key = 0; key < warp_size; ++key)
        more.add(shuffle(weight, key), own_values({shuffle(place.page, key), shuffle(place.offset, key)}));
      const float shrink = fast_exp2(largest - raised);
      more.add(shrink, sums);
      sums = more;
      total = fmaf(total, shrink, warp_sum(weight));
      largest = raised;
      if (!any_in_wave(has_columns_ && sums.finite_count() > 0)) break;
    }
    if (!has_columns_) return;
    const float factor =
        total == 0 ? 0 : arguments_.value_scale.of(piece_.rows.kv_head) * fast_reciprocal(total);
    store_item(arguments_.output_row(piece_, row), column_ / 8, sums.packed(problem_.dtype, factor),
               piece_.partial >= 0 && arguments_.partials.transposed);
    if (may_overflow() && column_ == 0) arguments_.store_lse(piece_, row, largest + log2f(total));
  }

  const AttentionArguments& arguments_;
  const AttentionProblem& problem_;
  const Piece& piece_;
  /// Of all the piece's segments.
  KeyRange keys_;
  int lane_;
  /// This lane's first.
  int column_;
  bool has_columns_;
};

}  // namespace turnout::gpu
