// How the MLA kernel's producer warpgroup finds and loads the keys of two `KeyList`s.
#pragma once

#include "gpu/attention/sm90/mla/loader.cuh"

namespace turnout::gpu::sm90::mla {

/// `KeyLookup` for both lists.
class ListLookup {
 public:
  __device__ ListLookup(const WgmmaParams& params, const Split& split, int lane_row)
      : token_(split.request),
        position_(split.keys.begin + lane_row),
        end_(split.keys.end),
        entry_(load(params, position_)),
        next_entry_(load(params, position_ + keys)),
        first_end_(params.lists[0].end(token_)) {}

  [[nodiscard]] __device__ ListedKey current(const WgmmaParams& params) const {
    return params.listed_key(position_, entry_, first_end_);
  }

  /// Lists have no window.
  __device__ void skip_before(int /*first_key*/) {}

  __device__ void advance(const WgmmaParams& params) {
    position_ += keys;
    entry_ = next_entry_;
    next_entry_ = load(params, position_ + keys);
  }

 private:
  [[nodiscard]] __device__ int load(const WgmmaParams& params, int position) const {
    return position < end_ && params.has_entry(position)
               ? __ldg(params.lists[params.list_of(position)].entry(token_, position))
               : -1;
  }

  int token_;
  int position_;
  int end_;
  int entry_;
  int next_entry_;
  int first_end_;
};

template <class C>
struct ListLoader : Loader<C> {
  using Loader<C>::params, Loader<C>::shared, Loader<C>::state;

  __device__ __forceinline__ void step(const Split& /*split*/, const ListedKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    shared.high_pipeline.producer_acquire(state);
    shared.high_pipeline.masks[state.index].set(key.row.valid);
    copy<C::low_panels, C::latent_panels>(key.row, shared.high_pipeline.full_barrier(state));
    shared.low_pipeline.producer_acquire(state);
    copy<0, C::low_panels>(key.row, shared.low_pipeline.full_barrier(state));
    state.advance();
  }

  template <int First, int End>
  __device__ __forceinline__ void copy(LaneRow row, Mbarrier& full) {
    shared.keys[state.index].template copy<End, First, End>(row, 0, params.policy());
    full.arrive();
    full.arrive_on_cp_async();
  }
};

/// `Fp8Loader` for `E8m0Row`s. A panel is one scale's codes, and the last panel is copied as it is.
template <class C>
struct E8m0Loader : Loader<C> {
  using Loader<C>::params, Loader<C>::shared, Loader<C>::state;
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int panels = E8m0Row::groups;

  /// By half.
  uint4 codes[2][panels] = {};
  uint2 scales[2] = {};
  ListedKey held = {};

  __device__ __forceinline__ void step(const Split& /*split*/, const ListedKey& next, bool /*starts*/,
                                       bool finishes) {
    if (!finishes) {
      prefetch(next);
      held = next;
      return load(0);
    }
    load(1);
    prefetch(next);
    begin_stage();
    convert(0, 0, panels);
    // The second half is used once before the first's loads start, and the waits keep them from sinking.
    convert(1, 0, 1);
    acquire_low();
    held = next;
    load(0);
    acquire_low();
    convert(1, 1, panels);
    fence_proxy_async();
    shared.high_pipeline.producer_commit(state);
    shared.low_pipeline.producer_commit(state);
    state.advance();
  }

  __device__ __forceinline__ void load(int half) {
    const uint64_t policy = params.policy();
    const int row = half * Rows::fp8_rows + lane_index() / 4;
    const uint8_t* from = held.row.of_lane(row) + lane_index() % 4 * vector_bytes;
    const auto* row_scales = reinterpret_cast<const uint2*>(LaneRow{held.scales, 0}.of_lane(row));
    const bool valid = (held.row.valid >> row & 1) != 0;
    scales[half] = {};
    if (valid) scales[half] = __ldg(row_scales);
#pragma unroll
    for (int panel = 0; panel < panels; ++panel)
      codes[half][panel] = load_or_zero(valid, from + E8m0Row::group * panel, policy);
  }

  /// Two lanes have each row. One takes its even lines, and the other its odd lines and its scales.
  __device__ __forceinline__ void prefetch(const ListedKey& next) const {
    if ((next.row.valid >> lane_index() & 1) == 0) return;
    const int odd = lane_index() / Rows::warp_rows;
    const uint8_t* line = next.row.data + odd * line_bytes;
    prefetch_to_l2(line);
    prefetch_to_l2(line + 2 * line_bytes);
    prefetch_to_l2(odd != 0 ? next.scales : line + 4 * line_bytes);
  }

  __device__ void acquire_low() { shared.low_pipeline.producer_acquire(state); }

  __device__ __forceinline__ void begin_stage() {
    shared.high_pipeline.producer_acquire(state);
    acquire_low();
    // As if the codes before the last panel took 16 bits each.
    shared.keys[state.index].template copy<Rows::panels, panels>(
        {held.row.data - E8m0Row::codes, held.row.valid}, 0, params.policy());
    shared.high_pipeline.full_barrier(state).arrive_on_cp_async();
    shared.low_pipeline.producer_commit(state);
    shared.high_pipeline.masks[state.index].set(held.row.valid);
  }

  __device__ __forceinline__ void convert(int half, int first_panel, int end_panel) {
#pragma unroll
    for (int panel = first_panel; panel < end_panel; ++panel) {
      const uint32_t twice =
          byte_perm(panel < 4 ? scales[half].x : scales[half].y, 0, 0x4040 + panel % 4 * 0x101);
      // Code 0 is subnormal in bf16. NaN's code gives infinity, which leaves no value of its group finite.
      const uint32_t powers = max(twice << 7, 0x00400040U);
      shared.keys[state.index].store_converted(
          half * Rows::fp8_rows, panel, codes[half][panel], [&](uint32_t word, int part) TURNOUT_INLINE {
            return Pair<C::type>::multiply(e4m3_pair<C::type>(word, part), powers);
          });
    }
  }
};

}  // namespace turnout::gpu::sm90::mla
