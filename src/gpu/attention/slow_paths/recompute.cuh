// The slow path for a NaN or an infinity in the value of a masked key: one warp recomputes its rows of a
// split, over all its segments, in scalar fp32.
//
// In the PV GEMM every row of a tile is multiplied by every value, and 0 times NaN is NaN. Here a row reads
// only the keys that it sees. Every loop's bounds are `uniform`, or ptxas would assume that the caller's
// loops diverge too. It is inlined, since a call makes ptxas serialise every wgmma of the kernel.
#pragma once

#include "gpu/attention/params.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

/// A kernel whose row refuses e4m3fnuz caches is spared their code. `Lists` is for one that may need this for
/// MLA with two caches, or with `E8m0Row`s.
template <bool TakesFnuz = false, bool Lists = false>
class Recomputation {
 public:
  /// For up to 256 `columns` from `first_column` on.
  __device__ __forceinline__ Recomputation(const AttentionParams& params, const Split& split, int first_key,
                                           int first_column, int columns)
      : params_(params),
        problem_(params.problem),
        split_(split),
        keys_{uniform(first_key), uniform(split.keys.end)},
        lane_(reread_thread_index() % warp_size),
        column_(first_column + 8 * lane_),
        has_columns_(8 * lane_ < columns && column_ < problem_.value_dim) {}

  /// For a warp that has stored the 16 rows from `first_row` on, and found that some are not finite.
  __device__ __forceinline__ void run(int first_row) const {
    first_row = uniform(first_row);
    const int end_row = uniform(min(first_row + 16, split_.rows.count));
    if (end_row <= first_row) return;
    if (!may_overflow() && !masks_a_bad_value({keys_seen(end_row - 1).begin, keys_seen(first_row).end}))
      return;
    sync_wave();
#pragma unroll 1
    for (int row = first_row; row < end_row; ++row) recompute(row);
  }

 private:
  /// A cache with group scales may hold keys beyond fp16's range. Only then can a log-sum-exp be wrong too.
  [[nodiscard]] __device__ bool may_overflow() const {
    return (problem_.format == CacheFormat::e4m3_groups || has_e8m0()) && problem_.dtype == DType::fp16;
  }

  [[nodiscard]] __device__ bool has_e8m0() const {
    return Lists && problem_.format == CacheFormat::e4m3_e8m0;
  }

  [[nodiscard]] __device__ KeyRange keys_seen(int row) const {
    const KeyRange seen = params_.schedule.keys_of({0, 0, split_.first_position}, split_.rows.first_row + row,
                                                   split_.rows.first_row + row + 1);
    return {max(uniform(seen.begin), keys_.begin), min(uniform(seen.end), keys_.end)};
  }

  [[nodiscard]] __device__ KeyLocation locate(int position) const {
    return params_.locate<Lists>(position, params_.entry_of<Lists>(split_.request, position));
  }

  [[nodiscard]] __device__ __forceinline__ Fp32x8 cached(const PagedRows& rows, int position,
                                                         KeyLocation location, int column) const {
    const KeyList& list = params_.lists[params_.list_of(position)];
    const uint8_t* row = (Lists ? list.rows : rows).row(location.page, location.offset, split_.rows.kv_head);
    if (has_e8m0()) {
      if (column >= E8m0Row::codes)
        return {*reinterpret_cast<const uint4*>(row + 2 * column - E8m0Row::codes), DType::bf16};
      return {*reinterpret_cast<const uint2*>(row + column),
              e8m0_value(E8m0Row::scales_of(row, location.offset, list.page_size)[column / E8m0Row::group])};
    }
    if (TakesFnuz && problem_.format == CacheFormat::e4m3fnuz) {
      const uint2 codes = *reinterpret_cast<const uint2*>(row + column);
      return {e4m3_pairs<DType::fp16, DType::e4m3fnuz>(codes.x, codes.y), DType::fp16};
    }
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

  [[nodiscard]] __device__ __forceinline__ Fp32x8 lane_values(int position, KeyLocation location) const {
    return has_columns_ && location.page >= 0 ? cached(params_.values, position, location, column_)
                                              : Fp32x8();
  }

  /// If not, the rows are not finite because of keys that they do see, which is the right result.
  [[nodiscard]] __device__ __forceinline__ bool masks_a_bad_value(KeyRange seen_by_all) const {
#pragma unroll 1
    for (int position = keys_.begin; position < keys_.end; ++position) {
      if (position >= seen_by_all.begin && position < seen_by_all.end) {
        position = seen_by_all.end - 1;
      } else if (any_in_wave(lane_values(position, locate(position)).finite_count() < 8)) {
        return true;
      }
    }
    return false;
  }

  /// In base 2.
  [[nodiscard]] __device__ __forceinline__ float score_of(const QueryRow& at, int position,
                                                          KeyLocation location) const {
    if (location.page < 0) return -INFINITY;
    float score = 0;
#pragma unroll 1
    for (int column = 0; column < problem_.key_dim; column += 8) {
      const uint8_t* query = params_.query_at(split_.rows.first_token + at.query, at.head, column);
      score += Fp32x8(*reinterpret_cast<const uint4*>(query), problem_.dtype)
                   .dot(cached(params_.keys, position, location, column));
    }
    score *= params_.scale * params_.key_scale.of(split_.rows.kv_head);
    if (problem_.softcap > 0) score = problem_.softcap * tanhf(score * fast_reciprocal(problem_.softcap));
    return score * log2_e;
  }

  /// Each lane scores one of 32 keys, then accumulates its columns of all 32. The loop runs backwards from
  /// the row's own key and stops once nothing is finite, so a request full of NaN ends quickly.
  __device__ __forceinline__ void recompute(int row) const {
    const QueryRow at(params_.schedule, split_.rows, row);
    const KeyRange seen = keys_seen(row);
    const bool has_sink = split_.is_first && params_.sinks.data != nullptr;
    const float sink =
        has_sink ? min_nan(float_of(params_.sinks, 0, at.head) * log2_e, -lowest_score) : -INFINITY;
    float row_max = fmaxf(sink, lowest_score);
    float row_sum = fast_exp2(sink - row_max);
    Fp32x8 acc;
#pragma unroll 1
    for (int end = seen.end; end > seen.begin; end -= warp_size) {
      const int position = end - 1 - lane_;
      const KeyLocation location = position >= seen.begin ? locate(position) : KeyLocation{-1, 0};
      const float score = score_of(at, position, location);
      const float new_max = fmaxf(row_max, max_over_lanes<1, warp_size>(score));
      const float prob = fast_exp2(score - new_max);
      Fp32x8 new_acc;
#pragma unroll 1
      for (int key = 0; key < warp_size; ++key)
        new_acc.add(shuffle(prob, key),
                    lane_values(end - 1 - key, {shuffle(location.page, key), shuffle(location.offset, key)}));
      const float rescale = fast_exp2(row_max - new_max);
      new_acc.add(rescale, acc);
      acc = new_acc;
      row_sum = fmaf(row_sum, rescale, warp_sum(prob));
      row_max = new_max;
      if (!any_in_wave(has_columns_ && acc.finite_count() > 0)) break;
    }
    if (!has_columns_) return;
    const float factor =
        row_sum == 0 ? 0 : params_.value_scale.of(split_.rows.kv_head) * fast_reciprocal(row_sum);
    store_vector(params_.output_row(split_, row), column_ / 8, acc.packed(problem_.dtype, factor),
                 split_.partial >= 0 && params_.partials.transposed);
    if (may_overflow() && column_ == 0) params_.store_lse(split_, row, row_max + log2f(row_sum));
  }

  const AttentionParams& params_;
  const AttentionProblem& problem_;
  const Split& split_;
  /// The keys of all the split's segments.
  KeyRange keys_;
  int lane_;
  /// The first of this lane's eight columns.
  int column_;
  bool has_columns_;
};

}  // namespace turnout::gpu
