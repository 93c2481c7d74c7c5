// The attention kernel that runs every problem: paged, latent and sparse, over any cache.
//
// A block walks its share: tiles of query rows (tokens x the heads of one KV head), with their keys. It
// stages 16 to 64 keys at a time in at most 53 KB, while the next ones travel to its registers and the places
// of those after them are looked up. A wave keeps 16 rows' queries and outputs in registers; where those are
// too wide, several waves split the columns and add up their scores. Memory bounds decode, and the reading of
// shared memory bounds prefill.
#include <utility>

#include "gpu/attention/portable/loader.cuh"
#include "gpu/attention/portable/plan.h"
#include "gpu/attention/recompute.cuh"
#include "gpu/attention/scheduler/block_range.cuh"
#include "gpu/attention/segments.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu::portable {
namespace {

using matrix::lane_rows;

template <DType Type, int Index>
struct Config {
  static constexpr DType dtype = Type;
  static constexpr FlashShape shape = flash_shapes[Index];
  static constexpr int key_columns = shape.key_columns;
  static constexpr int value_columns = shape.value_columns;
  static constexpr int waves = shape.waves;
  static constexpr int sharers = shape.sharers;
  static constexpr int keys = shape.keys;
  static constexpr bool latent = shape.latent;
  static constexpr int resident = shape.resident;
  static constexpr int threads = waves * wave_size;
  static constexpr int segment_floats = shape.segment_floats();
  static constexpr int key_tiles = keys / tile_side;
  /// A wave's share of the columns, in tiles.
  static constexpr int key_steps = key_columns / sharers / tile_side;
  static constexpr int value_steps = value_columns / sharers / tile_side;
  static_assert(!latent || (value_steps * tile_side == GroupedRow::group && key_steps == value_steps + 1));

  /// The first of the keys' columns in a sharer's step. Of a latent it has one group, then some of the rope.
  static __device__ int key_column(int share, int step) {
    if (!latent) return (share * key_steps + step) * tile_side;
    return (step < value_steps ? share * value_steps + step : sharers * value_steps + share) * tile_side;
  }

  using KeysInFlight = RowsInFlight<Type, threads, keys, key_columns, latent>;
  using ValuesInFlight = RowsInFlight<Type, threads, keys, value_columns, latent>;

  /// A member that a shape does not need is the size of one vector.
  struct SharedStorage {
    alignas(16) typename KeysInFlight::Staged key_rows;
    alignas(16) std::conditional_t<latent, uint4, typename ValuesInFlight::Staged> value_rows;
    std::conditional_t<sharers == 1, uint4, float4[waves][key_tiles][lane_rows][wave_size]> scores;
    typename KeysInFlight::Significands significands;
    /// These two are kept for the staged keys and for the next.
    KeyPlace places[2][keys];
    uint32_t present[2][2];
    BlockShare<threads> share;
  };
  static_assert(sizeof(SharedStorage) <= shape.shared_bytes());
};

/// One wave's 16 query rows, and its share of their columns.
template <class Config>
class WaveRows {
 public:
  using Scores = matrix::Accumulator[Config::key_tiles];
  using Shared = typename Config::SharedStorage;

  __device__ __forceinline__ WaveRows(const AttentionArguments& flash, const Piece& piece)
      : flash_(flash),
        piece_(piece),
        share_(wave_index() % Config::sharers),
        first_row_(wave_index() / Config::sharers * tile_side) {
    const AttentionProblem& problem = flash.problem;
    const KeyRange first = keys_seen(first_row_);
    const KeyRange last = keys_seen(first_row_ + tile_side - 1);
    seen_by_all_ = {last.begin, first.end};
    seen_by_any_ = first_row_ < piece.rows.count ? KeyRange{first.begin, last.end} : KeyRange{};
    scale_ = flash.scale * flash.key_scale.of(piece.rows.kv_head) *
             (problem.softcap > 0 ? 1 / problem.softcap : log2_e);
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      largest_[r] = -INFINITY;
      total_[r] = 0;
      const uint8_t* query = flash.q.row(token(r), head(r));
#pragma unroll
      for (int i = 0; i < 2 * Config::key_steps; ++i) {
        const int column = Config::key_column(share_, i / 2) + no_hoist(matrix::own_column(i % 2 * 2));
        queries_[i / 2].pairs[r][i % 2] = exists(r) && column < problem.key_dim
                                              ? *reinterpret_cast<const uint32_t*>(query + 2 * column)
                                              : 0;
      }
    }
  }

  /// Takes in the staged keys, which start at `position`. Every wave of the block calls this.
  __device__ __forceinline__ void attend(Shared& shared, int position, uint64_t present) {
    const bool active = position < seen_by_any_.end && position + Config::keys > seen_by_any_.begin;
    Scores scores = {};
    if (active) score(shared, scores);
    if constexpr (Config::sharers > 1) add_shares(shared, active, scores);
    if (!active) return;
    scale_and_cap(scores);
    if (position < seen_by_all_.begin || position + Config::keys > seen_by_all_.end ||
        present != ~uint64_t{0} >> (64 - Config::keys)) {
      mask(position, present, scores);
    }
    exponentiate(scores);
    finish_scales(shared, scores);
    add_values(shared, scores);
  }

  __device__ __forceinline__ void finish() {
    float factors[lane_rows];
    float lses[lane_rows];
    normalize(factors, lses);
    const auto each = [&](auto body) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < 4 * lane_rows * Config::value_steps; ++i)
        body(outputs_[i / 4 / lane_rows].values[i / 4 % lane_rows][i % 4], i / 4 % lane_rows);
    };
    const int first_key =
        piece_.continues || piece_.resumes
            ? join_segments<Config::threads, Config::segment_floats>(flash_, piece_, each, factors, lses)
            : piece_.keys.begin;
    if (piece_.continues) return;
    float probe = 0;
    each([&](float sum, int) TURNOUT_INLINE { probe += sum; });
    store(factors, lses);
    constexpr int columns = Config::value_steps * tile_side;
    if (any_in_wave(!is_finite(probe)))
      Recomputation(flash_, piece_, first_key, share_ * columns, columns).run(first_row_);
  }

 private:
  __device__ __forceinline__ void normalize(float (&factors)[lane_rows], float (&lses)[lane_rows]) const {
    const float value_scale = flash_.value_scale.of(piece_.rows.kv_head);
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      const float keys_total = matrix::sum_over_quarters(total_[r]);
      const float sink =
          piece_.leads && exists(r) ? flash_.sinks.at_or(0, head(r), -INFINITY) * log2_e : -INFINITY;
      const float base = base_for(fmaxf(largest_[r], sink));
      const float shrink = exp2f(largest_[r] - base);
      const float total = keys_total * shrink + exp2f(sink - base);
      factors[r] = keys_total == 0 ? 0 : value_scale * shrink / total;
      lses[r] = base + log2f(total);
    }
  }

  __device__ __forceinline__ void store(const float (&factors)[lane_rows],
                                        const float (&lses)[lane_rows]) const {
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      if (!exists(r)) continue;
      const int tile_row = no_hoist(first_row_ + matrix::own_row(r));
      if (share_ == 0 && matrix::own_quarter() == 0) flash_.store_lse(piece_, tile_row, lses[r]);
      auto* out = reinterpret_cast<uint32_t*>(flash_.output_row(piece_, tile_row));
#pragma unroll
      for (int i = 0; i < 2 * Config::value_steps; ++i) {
        const int column =
            (share_ * Config::value_steps + i / 2) * tile_side + no_hoist(matrix::own_column(i % 2 * 2));
        const float* sums = outputs_[i / 2].values[r] + i % 2 * 2;
        if (column < flash_.problem.value_dim)
          out[column / 2] = Pair<Config::dtype>::pack(sums[0] * factors[r], sums[1] * factors[r]);
      }
    }
  }

  /// Subtracted from the scores of a row, which may all be minus infinity.
  static __device__ float base_for(float largest) { return largest == -INFINITY ? 0 : largest; }

  /// Of a row of the tile, or of its last.
  [[nodiscard]] __device__ int query(int tile_row) const {
    return flash_.shares.group.divide(piece_.rows.first_row + min(tile_row, piece_.rows.count - 1));
  }
  [[nodiscard]] __device__ KeyRange keys_seen(int tile_row) const {
    return visible_keys(piece_.first_position + query(tile_row), flash_.problem.window,
                        flash_.problem.max_keys);
  }

  [[nodiscard]] __device__ bool exists(int r) const {
    return first_row_ + matrix::own_row(r) < piece_.rows.count;
  }
  [[nodiscard]] __device__ int token(int r) const {
    return piece_.rows.first_token + query(first_row_ + matrix::own_row(r));
  }
  [[nodiscard]] __device__ int head(int r) const {
    const int tile_row = no_hoist(first_row_ + matrix::own_row(r));
    return (piece_.rows.kv_head - query(tile_row)) * flash_.shares.group.value() + piece_.rows.first_row +
           tile_row;
  }

  /// Calls `body(score, lane row, key)`.
  template <class Body>
  static __device__ __forceinline__ void for_each(Scores& scores, Body body) {
#pragma unroll
    for (int tile = 0; tile < Config::key_tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4 * lane_rows; ++i)
        body(scores[tile].values[i / 4][i % 4], i / 4, tile * tile_side + matrix::own_column(i % 4));
    }
  }

  /// Multiplies scores or weights by what staging left out of this sharer's group's scales.
  __device__ __forceinline__ void finish_scales(const Shared& shared, Scores& scores) const {
    if constexpr (Config::latent) {
      if (flash_.problem.format != CacheFormat::e4m3_groups) return;
      for_each(scores, [&](float& score, int, int key) { score *= shared.significands[share_][key]; });
    }
  }

  __device__ __forceinline__ void score(const Shared& shared, Scores& scores) const {
#pragma unroll
    for (int step = 0; step < Config::key_steps; ++step) {
      if (step == Config::value_steps) finish_scales(shared, scores);
#pragma unroll
      for (int tile = 0; tile < Config::key_tiles; ++tile) {
        const uint16_t* keys = &shared.key_rows[tile * tile_side][Config::key_column(share_, step)];
        matrix::multiply<Config::dtype>(scores[tile], queries_[step],
                                        matrix::load<matrix::Side::right>(matrix::rows_at(
                                            keys, Config::key_columns + FlashShape::row_padding)));
      }
    }
  }

  /// Each sharer adds the shares in the same order, and so gets the same bits.
  __device__ __forceinline__ void add_shares(Shared& shared, bool active, Scores& scores) const {
    auto* shares = shared.scores + first_row_ / tile_side * Config::sharers;
#pragma unroll
    for (int i = 0; i < Config::key_tiles * lane_rows; ++i) {
      const float* own = scores[i / lane_rows].values[i % lane_rows];
      if (active)
        shares[share_][i / lane_rows][i % lane_rows][wave_lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (!active) return;
    for_each(scores, [](float& score, int, int) { score = 0; });
#pragma unroll
    for (int i = 0; i < Config::key_tiles * lane_rows; ++i) {
      float* sums = scores[i / lane_rows].values[i % lane_rows];
#pragma unroll
      for (int share = 0; share < Config::sharers; ++share) {
        const float4 part = shares[share][i / lane_rows][i % lane_rows][wave_lane()];
        sums[0] += part.x;
        sums[1] += part.y;
        sums[2] += part.z;
        sums[3] += part.w;
      }
    }
  }

  /// Leaves the scores as powers of two.
  __device__ __forceinline__ void scale_and_cap(Scores& scores) const {
    for_each(scores, [&](float& score, int, int) { score *= scale_; });
    const float cap = flash_.problem.softcap * log2_e;
    if (!Config::latent && cap > 0)
      for_each(scores, [&](float& score, int, int) { score = cap * tanhf(score); });
  }

  __device__ __forceinline__ void mask(int position, uint64_t present, Scores& scores) const {
    KeyRange seen[lane_rows];
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) seen[r] = keys_seen(first_row_ + matrix::own_row(r));
    for_each(scores, [&](float& score, int r, int key) {
      if (position + key < seen[r].begin || position + key >= seen[r].end || (present >> key & 1U) == 0)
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
      const float largest =
          fmaxf(largest_[r], matrix::max_over_quarters(bases[r]) - weight_lift<Config::dtype>);
      bases[r] = base_for(largest);
      const float shrink = fast_exp2(largest_[r] - bases[r]);
      largest_[r] = largest;
      total_[r] *= shrink;
#pragma unroll
      for (int i = 0; i < 4 * Config::value_steps; ++i) outputs_[i / 4].values[r][i % 4] *= shrink;
    }
    for_each(scores, [&](float& score, int r, int) {
      score = fast_exp2(score - bases[r]);
      total_[r] += score;
    });
  }

  __device__ __forceinline__ void add_values(const Shared& shared, const Scores& scores) {
    constexpr int stride =
        (Config::latent ? Config::key_columns : Config::value_columns) + FlashShape::row_padding;
    const uint16_t* values = &shared.key_rows[0][0];
    if constexpr (!Config::latent) values = &shared.value_rows[0][0];
    values += share_ * Config::value_steps * tile_side;
#pragma unroll
    for (int tile = 0; tile < Config::key_tiles; ++tile) {
      const matrix::Operand weights = matrix::to_operand<Config::dtype>(scores[tile]);
#pragma unroll
      for (int step = 0; step < Config::value_steps; ++step) {
        matrix::multiply<Config::dtype>(outputs_[step], weights,
                                        matrix::load_transposed<matrix::Side::right>(matrix::rows_at(
                                            values + (tile * stride + step) * tile_side, stride)));
      }
    }
  }

  const AttentionArguments& flash_;
  const Piece& piece_;
  int share_;
  int first_row_;
  KeyRange seen_by_all_;
  KeyRange seen_by_any_;
  float scale_;
  /// Of the scores so far, less the lift.
  float largest_[lane_rows];
  /// Over this lane's quarter of the keys.
  float total_[lane_rows];
  matrix::Operand queries_[Config::key_steps];
  matrix::Accumulator outputs_[Config::value_steps] = {};
};

/// The block's first warps look up where the keys lie, one key a thread.
template <class Config>
class KeyFinder {
 public:
  __device__ KeyFinder(const AttentionArguments& flash, const Piece& piece) : flash_(flash), piece_(piece) {}

  __device__ void look_up(int first_position) {
    position_ = first_position + thread_index();
    entry_ = -1;
    if (thread_index() < Config::keys && position_ < piece_.keys.end)
      entry_ = flash_.shares.requests.pages_of(piece_.request)[key_entry(flash_.problem, position_)];
  }

  __device__ void publish(typename Config::SharedStorage& shared, int buffer) const {
    if (thread_index() >= round_up(Config::keys, warp_size)) return;
    const KeyPlace place = key_place(flash_.problem, position_, entry_);
    if (thread_index() < Config::keys) shared.places[buffer][thread_index()] = place;
    const uint32_t present = ballot(place.page >= 0);
    if (lane_index() == 0) shared.present[buffer][thread_index() / warp_size] = present;
  }

 private:
  const AttentionArguments& flash_;
  const Piece& piece_;
  int position_;
  int entry_;
};

template <class Config>
__device__ __forceinline__ void attend_piece(const AttentionArguments& flash, const Piece& piece) {
  auto& shared = shared_storage<typename Config::SharedStorage>();
  const AttentionProblem& problem = flash.problem;
  KeyFinder<Config> finder(flash, piece);
  finder.look_up(piece.keys.begin);
  WaveRows<Config> rows(flash, piece);
  typename Config::KeysInFlight keys;
  typename Config::ValuesInFlight values;
  // The first round only starts the loads.
  int buffer = 0;
  for (int position = piece.keys.begin - Config::keys; position < piece.keys.end; position += Config::keys) {
    const bool started = position >= piece.keys.begin;
    __syncthreads();
    if (started) {
      keys.stage(problem.format, shared.key_rows);
      if constexpr (Config::latent) keys.stage_significands(problem.format, shared.significands);
      if constexpr (!Config::latent) values.stage(problem.format, shared.value_rows);
    }
    finder.publish(shared, buffer ^ 1);
    __syncthreads();
    keys.fetch(flash.keys, problem.format, piece.rows.kv_head, problem.key_dim, shared.places[buffer ^ 1]);
    if constexpr (!Config::latent)
      values.fetch(flash.values, problem.format, piece.rows.kv_head, problem.value_dim,
                   shared.places[buffer ^ 1]);
    finder.look_up(position + 2 * Config::keys);
    if (started) {
      const uint32_t* present = shared.present[buffer];
      rows.attend(shared, position, present[0] | (Config::keys > warp_size ? uint64_t{present[1]} << 32 : 0));
    }
    buffer ^= 1;
  }
  rows.finish();
}

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::resident)
    flash_kernel(const __grid_constant__ AttentionArguments flash) {
  auto& share = shared_storage<typename Config::SharedStorage>().share;
  share.start(flash.shares, flash.partials.cuts);
  while (share.next(flash.shares)) attend_piece<Config>(flash, share.piece());
}

template <class Config>
void launch_flash(const AttentionArguments& flash, Stream stream) {
  launch<flash_kernel<Config>>("launching the portable attention kernel",
                               {flash.shares.blocks(), Config::threads,
                                sizeof(typename Config::SharedStorage), stream, Start::after_previous},
                               flash);
}

template <DType Type, int... Indices>
void launch_shape(const AttentionArguments& flash, Stream stream,
                  std::integer_sequence<int, Indices...> /*all*/) {
  std::array{launch_flash<Config<Type, Indices>>...}[flash_shape_index(flash.problem)](flash, stream);
}

}  // namespace

void run_attention(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  const AttentionTile tile = flash_shape(problem).tile();
  const Shares shares = Shares::of(problem, call.requests, tile, flash_blocks(problem, call.device));
  const auto flash = AttentionArguments::of(call, shares);
  with_dtype(problem.dtype, [&](auto type) {
    launch_shape<type.value>(flash, call.stream, std::make_integer_sequence<int, flash_shapes.size()>{});
  });
  launch_merge_partials(call, shares, flash.partials);
}

}  // namespace turnout::gpu::portable
