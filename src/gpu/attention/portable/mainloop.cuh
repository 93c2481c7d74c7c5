// The portable attention kernel's sizes, and one wave's QK GEMM, online softmax, PV GEMM and epilogue.
#pragma once

#include "gpu/attention/merge/fold.cuh"
#include "gpu/attention/portable/loader.cuh"
#include "gpu/attention/scheduler/range_search.cuh"
#include "gpu/attention/slow_paths/recompute.cuh"
#include "gpu/attention/slow_paths/segments.cuh"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu::portable {

using matrix::lane_rows;

template <DType Type, int Index>
struct FlashConfig {
  static constexpr DType dtype = Type;
  static constexpr FlashShape shape = flash_shapes[Index];
  static constexpr int key_columns = shape.key_columns;
  static constexpr int value_columns = shape.value_columns;
  static constexpr int waves = shape.waves;
  static constexpr int slices = shape.slices;
  static constexpr int keys = shape.keys;
  static constexpr bool is_mla = shape.is_mla;
  static constexpr int resident = shape.resident;
  static constexpr int threads = waves * wave_size;
  static constexpr int segment_floats = shape.segment_floats();
  static constexpr int key_tiles = keys / tile_side;
  /// A wave's slice of the columns, in MMA tiles.
  static constexpr int key_steps = key_columns / slices / tile_side;
  static constexpr int value_steps = value_columns / slices / tile_side;
  static_assert(!is_mla || (value_steps * tile_side == GroupedRow::group && key_steps == value_steps + 1));

  /// The first key column of a slice's step. An MLA slice has one scale group, then some of the rope.
  static __device__ int key_column(int slice, int step) {
    if (!is_mla) return (slice * key_steps + step) * tile_side;
    return (step < value_steps ? slice * value_steps + step : slices * value_steps + slice) * tile_side;
  }

  using KeyLoader = RowLoader<Type, threads, keys, key_columns, is_mla>;
  using ValueLoader = RowLoader<Type, threads, keys, value_columns, is_mla>;

  /// A member that a shape does not need is the size of one vector.
  struct SharedStorage {
    alignas(16) typename KeyLoader::SmemRows key_rows;
    alignas(16) std::conditional_t<is_mla, uint4, typename ValueLoader::SmemRows> value_rows;
    std::conditional_t<slices == 1, uint4, float4[waves][key_tiles][lane_rows][wave_size]> scores;
    typename KeyLoader::Significands significands;
    /// The keys that all of a wave's rows see, and that any does. In registers, they would cause spills.
    alignas(16) KeyRange seen[waves][2];
    /// These two are double-buffered: for the tile in shared memory, and for the next.
    KeyLocation locations[2][keys];
    uint32_t valid[2][2];
    BlockRange<threads, Invariance::optional> range;
  };
  static_assert(sizeof(SharedStorage) <= shape.shared_bytes());
};

/// One wave's 16 query rows, and its slice of their columns. Queries and outputs stay in registers.
template <class C>
class FlashMainloop {
 public:
  using Scores = matrix::Accumulator[C::key_tiles];
  using Shared = typename C::SharedStorage;

  __device__ __forceinline__ FlashMainloop(const AttentionParams& params, const Split& split, Shared& shared)
      : params_(params),
        split_(split),
        slice_(wave_index() % C::slices),
        first_row_(wave_index() / C::slices * tile_side) {
    const AttentionProblem& problem = params.problem;
    const KeyRange first = keys_seen(first_row_);
    const KeyRange last = keys_seen(first_row_ + tile_side - 1);
    if (wave_lane() == 0) {
      shared.seen[thread_index() / wave_size][0] = {last.begin, first.end};
      shared.seen[thread_index() / wave_size][1] =
          first_row_ < split.rows.count ? KeyRange{first.begin, last.end} : KeyRange{};
    }
    scale_ = params.scale * params.key_scale.of(split.rows.kv_head) *
             (problem.softcap > 0 ? 1 / problem.softcap : log2_e);
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      row_max_[r] = -INFINITY;
      row_sum_[r] = 0;
#pragma unroll
      for (int i = 0; i < 2 * C::key_steps; ++i) {
        const int column = C::key_column(slice_, i / 2) + no_hoist(matrix::own_column(i % 2 * 2));
        queries_[i / 2].pairs[r][i % 2] =
            exists(r) && column < problem.key_dim
                ? *reinterpret_cast<const uint32_t*>(params.query_at(token(r), head(r), column))
                : 0;
      }
    }
  }

  /// Attends to the tile in shared memory, which starts at `position`. Every wave of the block calls this.
  __device__ __forceinline__ void attend(Shared& shared, int position, uint64_t valid) {
    const auto& [seen_by_all, seen_by_any] = shared.seen[first_row_ / tile_side * C::slices];
    const bool active = position < seen_by_any.end && position + C::keys > seen_by_any.begin;
    Scores scores = {};
    if (active) gemm_qk(shared, scores);
    if constexpr (C::slices > 1) reduce_slices(shared, active, scores);
    if (!active) return;
    scale_and_cap(scores);
    if (position < seen_by_all.begin || position + C::keys > seen_by_all.end ||
        valid != ~uint64_t{0} >> (64 - C::keys)) {
      mask(position, valid, scores);
    }
    exponentiate(scores);
    apply_significands(shared, scores);
    gemm_pv(shared, scores);
  }

  __device__ __forceinline__ void epilogue() {
    float factors[lane_rows];
    float lses[lane_rows];
    normalize(factors, lses);
    const auto each = [&](auto body) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < 4 * lane_rows * C::value_steps; ++i)
        body(acc_[i / 4 / lane_rows].values[i / 4 % lane_rows][i % 4], i / 4 % lane_rows);
    };
    const int first_key = split_.continues || split_.resumes ? merge_segments<C::threads, C::segment_floats>(
                                                                   params_, split_, each, factors, lses)
                                                             : split_.keys.begin;
    if (split_.continues) return;
    float probe = 0;
    each([&](float acc, int) TURNOUT_INLINE { probe += acc; });
    store(factors, lses);
    constexpr int columns = C::value_steps * tile_side;
    if (any_in_wave(!is_finite(probe)))
      Recomputation<true, C::is_mla>(params_, split_, first_key, slice_ * columns, columns).run(first_row_);
    if (split_.fold != Fold::none) fold();
  }

 private:
  /// The lanes that share some rows divide them. It takes the stored log-sum-exps, which may be recomputed.
  __device__ __forceinline__ void fold() const {
    constexpr int row_lanes = 4 / lane_rows;
    constexpr int vectors = C::value_steps * tile_side / 8;
    __syncthreads();
    const int quarter = no_hoist(matrix::own_quarter());
    const int row = first_row_ + matrix::own_row(quarter / row_lanes);
    const RowPart<vectors / row_lanes, row_lanes> part{
        row, slice_ * vectors + quarter % row_lanes,
        load_cache_global(&params_.partials.lse(split_.partial, min(row, split_.rows.count - 1)))};
    fold_stored<C::dtype, C::threads, C::segment_floats, 2>(params_, split_, part);
  }

  __device__ __forceinline__ void normalize(float (&factors)[lane_rows], float (&lses)[lane_rows]) const {
    const float value_scale = params_.value_scale.of(split_.rows.kv_head);
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      const float keys_sum = matrix::sum_over_quarters(row_sum_[r]);
      const float sink =
          split_.is_first && exists(r) ? params_.sinks.at_or(0, head(r), -INFINITY) * log2_e : -INFINITY;
      const float base = base_for(fmaxf(row_max_[r], sink));
      const float rescale = exp2f(row_max_[r] - base);
      const float total = keys_sum * rescale + exp2f(sink - base);
      factors[r] = keys_sum == 0 ? 0 : value_scale * rescale / total;
      lses[r] = base + log2f(total);
    }
  }

  __device__ __forceinline__ void store(const float (&factors)[lane_rows],
                                        const float (&lses)[lane_rows]) const {
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      if (!exists(r)) continue;
      const int tile_row = no_hoist(first_row_ + matrix::own_row(r));
      if (slice_ == 0 && matrix::own_quarter() == 0) params_.store_lse(split_, tile_row, lses[r]);
      auto* out = reinterpret_cast<uint32_t*>(params_.output_row(split_, tile_row));
#pragma unroll
      for (int i = 0; i < 2 * C::value_steps; ++i) {
        const int column =
            (slice_ * C::value_steps + i / 2) * tile_side + no_hoist(matrix::own_column(i % 2 * 2));
        const float* pair = acc_[i / 2].values[r] + i % 2 * 2;
        if (column < params_.problem.value_dim)
          out[column / 2] = Pair<C::dtype>::pack(pair[0] * factors[r], pair[1] * factors[r]);
      }
    }
  }

  /// Subtracted from the scores of a row, which may all be minus infinity.
  static __device__ float base_for(float row_max) { return row_max == -INFINITY ? 0 : row_max; }

  /// The token of a row, counted in its request. Rows past the tile's end get the last one's.
  [[nodiscard]] __device__ int query(int tile_row) const {
    return params_.schedule.gqa_group.divide(split_.rows.first_row + min(tile_row, split_.rows.count - 1));
  }
  [[nodiscard]] __device__ KeyRange keys_seen(int tile_row) const {
    return visible_keys(split_.first_position + query(tile_row), params_.problem.window,
                        params_.problem.max_keys);
  }

  [[nodiscard]] __device__ bool exists(int r) const {
    return first_row_ + matrix::own_row(r) < split_.rows.count;
  }
  [[nodiscard]] __device__ int token(int r) const {
    return split_.rows.first_token + query(first_row_ + matrix::own_row(r));
  }
  [[nodiscard]] __device__ int head(int r) const {
    const int tile_row = no_hoist(first_row_ + matrix::own_row(r));
    return (split_.rows.kv_head - query(tile_row)) * params_.schedule.gqa_group.value() +
           split_.rows.first_row + tile_row;
  }

  /// Calls `body(score, lane row, key)`.
  template <class Body>
  static __device__ __forceinline__ void for_each(Scores& scores, Body body) {
#pragma unroll
    for (int tile = 0; tile < C::key_tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4 * lane_rows; ++i)
        body(scores[tile].values[i / 4][i % 4], i / 4, tile * tile_side + matrix::own_column(i % 4));
    }
  }

  /// Multiplies scores or probabilities by the part of this slice's group scales that the loader left out.
  __device__ __forceinline__ void apply_significands(const Shared& shared, Scores& scores) const {
    if constexpr (C::is_mla) {
      if (params_.problem.format != CacheFormat::e4m3_groups) return;
      for_each(scores, [&](float& score, int, int key) { score *= shared.significands[slice_][key]; });
    }
  }

  __device__ __forceinline__ void gemm_qk(const Shared& shared, Scores& scores) const {
#pragma unroll
    for (int step = 0; step < C::key_steps; ++step) {
      if (step == C::value_steps) apply_significands(shared, scores);
#pragma unroll
      for (int tile = 0; tile < C::key_tiles; ++tile) {
        const uint16_t* keys = &shared.key_rows[tile * tile_side][C::key_column(slice_, step)];
        matrix::multiply<C::dtype>(scores[tile], queries_[step],
                                   matrix::load<matrix::Side::right>(
                                       matrix::rows_at(keys, C::key_columns + FlashShape::row_padding)));
      }
    }
  }

  /// Each wave adds the slices in the same order, and so gets the same bits.
  __device__ __forceinline__ void reduce_slices(Shared& shared, bool active, Scores& scores) const {
    auto* parts = shared.scores + first_row_ / tile_side * C::slices;
#pragma unroll
    for (int i = 0; i < C::key_tiles * lane_rows; ++i) {
      const float* own = scores[i / lane_rows].values[i % lane_rows];
      if (active) parts[slice_][i / lane_rows][i % lane_rows][wave_lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (!active) return;
    for_each(scores, [](float& score, int, int) { score = 0; });
#pragma unroll
    for (int i = 0; i < C::key_tiles * lane_rows; ++i) {
      float* total = scores[i / lane_rows].values[i % lane_rows];
#pragma unroll
      for (int slice = 0; slice < C::slices; ++slice) {
        const float4 part = parts[slice][i / lane_rows][i % lane_rows][wave_lane()];
        total[0] += part.x;
        total[1] += part.y;
        total[2] += part.z;
        total[3] += part.w;
      }
    }
  }

  /// Leaves the scores in base 2.
  __device__ __forceinline__ void scale_and_cap(Scores& scores) const {
    for_each(scores, [&](float& score, int, int) { score *= scale_; });
    const float cap = params_.problem.softcap * log2_e;
    if (!C::is_mla && cap > 0) for_each(scores, [&](float& score, int, int) { score = cap * tanhf(score); });
  }

  __device__ __forceinline__ void mask(int position, uint64_t valid, Scores& scores) const {
    KeyRange seen[lane_rows];
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) seen[r] = keys_seen(first_row_ + matrix::own_row(r));
    for_each(scores, [&](float& score, int r, int key) {
      if (position + key < seen[r].begin || position + key >= seen[r].end || (valid >> key & 1U) == 0)
        score = -INFINITY;
    });
  }

  __device__ __forceinline__ void exponentiate(Scores& scores) {
    float bases[lane_rows];
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) bases[r] = -INFINITY;
    for_each(scores, [&](float& score, int r, int) { bases[r] = fmaxf(bases[r], score); });
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      const float row_max = fmaxf(row_max_[r], matrix::max_over_quarters(bases[r]) - max_offset<C::dtype>);
      bases[r] = base_for(row_max);
      const float rescale = fast_exp2(row_max_[r] - bases[r]);
      row_max_[r] = row_max;
      row_sum_[r] *= rescale;
#pragma unroll
      for (int i = 0; i < 4 * C::value_steps; ++i) acc_[i / 4].values[r][i % 4] *= rescale;
    }
    for_each(scores, [&](float& score, int r, int) {
      score = fast_exp2(score - bases[r]);
      row_sum_[r] += score;
    });
  }

  __device__ __forceinline__ void gemm_pv(const Shared& shared, const Scores& scores) {
    constexpr int stride = (C::is_mla ? C::key_columns : C::value_columns) + FlashShape::row_padding;
    const uint16_t* values = &shared.key_rows[0][0];
    if constexpr (!C::is_mla) values = &shared.value_rows[0][0];
    values += slice_ * C::value_steps * tile_side;
#pragma unroll
    for (int tile = 0; tile < C::key_tiles; ++tile) {
      const matrix::Operand probs = matrix::to_operand<C::dtype>(scores[tile]);
#pragma unroll
      for (int step = 0; step < C::value_steps; ++step) {
        matrix::multiply<C::dtype>(acc_[step], probs,
                                   matrix::load_transposed<matrix::Side::right>(
                                       matrix::rows_at(values + (tile * stride + step) * tile_side, stride)));
      }
    }
  }

  const AttentionParams& params_;
  const Split& split_;
  int slice_;
  int first_row_;
  float scale_;
  /// The running max, less `max_offset`.
  float row_max_[lane_rows];
  /// The running sum, over this lane's quarter of the keys.
  float row_sum_[lane_rows];
  matrix::Operand queries_[C::key_steps];
  matrix::Accumulator acc_[C::value_steps] = {};
};

}  // namespace turnout::gpu::portable
