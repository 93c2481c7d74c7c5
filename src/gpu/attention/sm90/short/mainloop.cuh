// One warp of the short kernel: it loads every so-many-th tile of keys, and attends to them by itself.
#pragma once

#include "gpu/attention/fresh_load.cuh"
#include "gpu/attention/sm90/short/storage.cuh"
#include "gpu/dequant/pairs.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::short_attention {

/// A lane's row of a tile: a key in the first 16 lanes, and its value in the others.
struct LaneRow {
  const uint8_t* address;
  /// -1 if there is no such key.
  int slot;
};

/// Which keys a warp takes. Whatever the batch's arrays hold, it reads nothing outside the tensors.
class WarpKeys {
 public:
  WarpKeys() = default;
  __device__ __forceinline__ WarpKeys(const Params& params, const Place& place, const Requests& requests,
                                      int warp, int warps)
      : step_(warps * params.grid.cluster * tile_keys) {
    const AttentionProblem& problem = params.problem;
    const Request own =
        lane_index() < problem.requests ? requests.at(lane_index(), problem.tokens) : Request{};
    const int query = place.token - own.first_token;
    const uint32_t owners = ballot(query >= 0 && query < own.queries);
    if (owners == 0) return;
    const int index = __ffs(static_cast<int>(owners)) - 1;
    const KeyRange seen =
        visible_keys(shuffle(requests.position_of(own, query), index), problem.window, problem.max_keys);
    pages_ = requests.pages_of(index);
    first_ = seen.begin + (warp * params.grid.cluster + place.rank) * tile_keys;
    end_ = seen.end;
  }

  [[nodiscard]] __device__ bool has_tile(int tile) const { return first_ + tile * step_ < end_; }

  /// The block table's entry for this lane's key, or -1.
  [[nodiscard]] __device__ int page_of(const Params& params, int tile) const {
    return position(tile) < end_ ? FreshLoad{}(pages_ + params.page_size.divide(position(tile))) : -1;
  }

  [[nodiscard]] __device__ LaneRow row_of(const Params& params, int kv_head, int tile, int page) const {
    const int offset = position(tile) - params.page_size.divide(position(tile)) * params.page_size.value();
    const PagedRows& rows = lane_index() < tile_keys ? params.keys : params.values;
    if (page < 0 || page >= params.problem.pages) return {rows.data, -1};
    return {rows.row(page, offset, kv_head), page * params.page_size.value() + offset};
  }

 private:
  [[nodiscard]] __device__ int position(int tile) const {
    return first_ + tile * step_ + lane_index() % tile_keys;
  }

  int step_ = 0;
  const int32_t* pages_ = nullptr;
  int first_ = 0;
  int end_ = 0;
};

/// Starts the copies of a tile.
template <class C>
__device__ __forceinline__ void load_tile(typename SharedStorage<C>::Tile& tile, LaneRow own) {
  constexpr int copy_rows = warp_size / C::vectors;
  const int first_row = lane_index() / C::vectors;
  const uint32_t present = ballot(own.slot >= 0) >> first_row;
  const uint64_t policy = evict_first_policy();
  const int vector = lane_index() % C::vectors;
  const uint32_t first = shared_address(tile) + 16 * (first_row * C::vectors + (vector ^ first_row));
  // Unrolled, all the addresses would be in registers at once.
#pragma unroll 1
  for (int half = 0; half < warp_size; half += tile_keys) {
#pragma unroll
    for (int row = 0; row < tile_keys; row += copy_rows) {
      const uint64_t from = shuffle(reinterpret_cast<uint64_t>(own.address), half + first_row + row);
      cp_async_zfill((present >> row & 1) != 0, (first ^ row % 8 * 16) + (half + row) * C::vectors * 16,
                     // NOLINTNEXTLINE(performance-no-int-to-ptr): shuffles move integers
                     reinterpret_cast<const uint4*>(from) + vector, policy);
    }
  }
}

template <class C>
class Mainloop {
 public:
  using Tile = typename SharedStorage<C>::Tile;

  __device__ __forceinline__ Mainloop(const Params& params, SharedStorage<C>& shared)
      : params_(params), shared_(shared) {
    const auto* words = reinterpret_cast<const uint32_t*>(shared.queries[lane_index() / 4]);
#pragma unroll
    for (int i = 0; i < C::vectors; ++i) queries_[i] = words[4 * i + lane_index() % 4];
  }

  /// The tile's copies have ended. In the QK GEMM, the heads are the first eight rows of each mma.
  __device__ __forceinline__ void attend(Tile& tile, int slot) {
    copy_fresh_rows(tile, slot);
    const uint32_t seen = ballot(slot >= 0) >> lane_index() % 4 * 2;
    const uint32_t own_row =
        shared_address(&tile[0][lane_index() % tile_keys][lane_index() / tile_keys ^ lane_index() % 8]);
    const auto address = [&](int which, int pair) TURNOUT_INLINE {
      return (own_row ^ pair % 4 * 32) + pair / 4 * 128 + which * static_cast<uint32_t>(sizeof tile[0]);
    };
    float products[2][4] = {};
#pragma unroll
    for (int pair = 0; pair < C::vectors / 2; ++pair) {
      uint32_t words[4];
      ldmatrix(words, address(0, pair));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma<C::type>(products[i], {queries_[2 * pair], 0, queries_[2 * pair + 1], 0}, words[i], words[i + 2]);
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = (seen >> (i / 2 * 8 + i % 2) & 1) != 0 ? __fmul_rn(products[i / 2][i % 2], params_.scale)
                                                         : -INFINITY;
    // Each tile has its own maximum and accumulators, so fp16 keeps its probabilities, and no sum grows long
    // on the tensor cores, which round towards zero.
    const float largest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    const float tile_max = fmaxf(max_over_lanes<1, 4>(largest), lowest_score);
    const float new_max = fmaxf(max_, tile_max);
    const float old_factor = fast_exp2(max_ - new_max);
    const float factor = fast_exp2(tile_max - new_max - max_offset<C::type>);
#pragma unroll
    for (float& score : scores) score = fast_exp2(score - tile_max + max_offset<C::type>);
    max_ = new_max;
    sum_ = fmaf(sum_, old_factor, (scores[0] + scores[1] + (scores[2] + scores[3])) * factor);
    const uint32_t probs[2] = {Pair<C::type>::pack(scores[0], scores[1]),
                               Pair<C::type>::pack(scores[2], scores[3])};
    // The PV GEMM is transposed, so that it fills the mma's 16 rows. A lane has heads 2t and 2t + 1 there.
    const int quad = lane_index() % 4 * 8;
    const float old_factors[2] = {shuffle(old_factor, quad), shuffle(old_factor, quad + 4)};
    const float factors[2] = {shuffle(factor, quad), shuffle(factor, quad + 4)};
#pragma unroll
    for (int pair = 0; pair < C::vectors / 2; ++pair) {
      uint32_t words[4];
      ldmatrix_trans(words, address(1, pair));
      float four[4] = {};
      mma<C::type>(four, {words[0], words[2], words[1], words[3]}, probs[0], probs[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        acc_[pair][i] = fmaf(acc_[pair][i], old_factors[i % 2], four[i] * factors[i % 2]);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(Partial<C::dim> (&partials)[tile_heads]) const {
#pragma unroll
    for (int i = 0; i < 2 * C::vectors; ++i) {
      auto* acc = reinterpret_cast<float*>(partials[lane_index() % 4 * 2 + i % 2].acc);
      acc[i / 2 * 8 + lane_index() / 4] = acc_[i / 4][i % 4];
    }
    const float sum = sum_over_lanes<1, 4>(sum_);
    if (lane_index() % 4 == 0) partials[lane_index() / 4].totals = {max_, sum, 0, 0};
  }

 private:
  /// Replaces the rows that this call writes, since another block may not have written them yet.
  __device__ __forceinline__ void copy_fresh_rows(Tile& tile, int slot) const {
    __syncwarp();
    const int which = lane_index() / tile_keys;
    const int vector = lane_index() % tile_keys;
#pragma unroll 1
    for (int token = 0; token < params_.problem.tokens; ++token) {
      const int new_slot = shared_.snapshot.slot(params_.new_tokens, token);
#pragma unroll 1
      for (uint32_t rows = ballot(slot >= 0 && slot == new_slot) & 0xFFFFU; rows != 0; rows &= rows - 1) {
        const int row = __ffs(static_cast<int>(rows)) - 1;
        if (vector < C::vectors) tile[which][row][vector ^ row % 8] = shared_.fresh[which][token][vector];
      }
    }
    __syncwarp();
  }

  const Params& params_;
  SharedStorage<C>& shared_;
  uint32_t queries_[C::vectors] = {};
  float acc_[C::vectors / 2][4] = {};
  float max_ = lowest_score;
  /// Over this lane's keys only.
  float sum_ = 0;
};

}  // namespace turnout::gpu::sm90::short_attention
