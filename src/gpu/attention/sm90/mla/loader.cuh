// How the MLA kernel's producer warpgroup fills a stage.
#pragma once

#include "gpu/attention/sm90/mla/storage.cuh"

namespace turnout::gpu::sm90::mla {

template <class C>
struct Loader {
  using Rows = typename C::Rows;
  static constexpr int lag = 0;

  const WgmmaParams& params;
  SharedStorage<C>& shared;
  PipelineState<C::stages> state = {};

  static __device__ int lane_key_row() { return Rows::lane_row(); }

  __device__ void load_queries(const Split& split) {
    const int bytes = 2 * params.problem.key_dim;
    LaneRow query = lane_query(params, split.rows, Rows::lane_row());
    shared.queries.template copy<C::latent_panels, 0, C::latent_panels>(query, bytes);
    if constexpr (C::key_lists) return;
    // `copy` counts a row's bytes from its first panel.
    const QueryRow at(params.schedule, split.rows, Rows::lane_row());
    query.data =
        params.q_rope.row(split.rows.first_token + at.query, at.head) - C::latent_panels * line_bytes;
    shared.queries.template copy<0, C::latent_panels>(query, bytes);
  }

  __device__ __forceinline__ void step(const Split& /*split*/, const LaneKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    shared.high_pipeline.producer_acquire(state);
    shared.high_pipeline.masks[state.index].set(key.valid);
    load<C::low_panels, Rows::panels>(key, shared.high_pipeline.full_barrier(state));
    shared.low_pipeline.producer_acquire(state);
    load<0, C::low_panels>(key, shared.low_pipeline.full_barrier(state));
    state.advance();
  }

  template <int First, int End>
  __device__ __forceinline__ void load(const LaneKey& key, Mbarrier& full) {
    params.key_tma.load<C::latent_panels, First, End>(shared.keys[state.index], params.keys,
                                                      params.problem.key_dim, key, 0, full, params.policy());
  }
};

/// Shared memory has no room for a third tile, so FP8 codes wait in registers: half a tile is in flight while
/// the other half is converted. Instructions bound this, and one spilled register costs 5 to 10%.
template <class C>
struct Fp8Loader : Loader<C> {
  using Loader<C>::params, Loader<C>::shared, Loader<C>::state;
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int last = C::latent_panels;
  static constexpr int fp8_panels = C::group_scales ? last : last + 1;
  static_assert(Rows::warp_rows == 2 * Rows::fp8_rows);

  /// By half and panel. The last is the rope's codes, or the latent's scales if `C::group_scales`.
  uint4 held[2][last + 1] = {};
  LaneRow held_row = {};

  /// ptxas gives a loop's global loads one scoreboard, so a wait for one is a wait for all. Each half is
  /// therefore used once before the other's loads start.
  __device__ __forceinline__ void step(const Split& /*split*/, const LaneKey& key, bool /*starts*/,
                                       bool finishes) {
    const LaneRow next = key.in(params.keys);
    if (!finishes) {
      prefetch(next);
      held_row = next;
      return load(0);
    }
    load(1);
    prefetch(next);
    begin_stage();
    bool non_power_of_two = park_scales(0);
    convert(0, 0, fp8_panels);
    // The second half is first used here: by its scales, or if it has none, by its first panel.
    non_power_of_two |= park_scales(1);
    constexpr int early = C::group_scales ? 0 : 1;
    convert(1, 0, early);
    // Both waits return at once. Their branches keep ptxas from sinking the loads to the end of the loop.
    acquire_low();
    held_row = next;
    load(0);
    acquire_low();
    convert(1, early, fp8_panels);
    // The two paths add in different orders, and a dense tile has keys that only its later tokens see.
    non_power_of_two |= C::invariant && !params.schedule.sparse;
    if constexpr (C::group_scales) shared.significands[state.index].finish(non_power_of_two);
    fence_proxy_async();
    shared.high_pipeline.producer_commit(state);
    shared.low_pipeline.producer_commit(state);
    state.advance();
  }

  __device__ __forceinline__ void load(int half) {
    const int column = lane_index() % 4 * vector_bytes;
    const uint64_t policy = params.policy();
    const int row = half * Rows::fp8_rows + lane_index() / 4;
    const uint8_t* from = held_row.of_lane(row);
    const bool valid = (held_row.valid >> row & 1) != 0;
#pragma unroll
    for (int panel = 0; panel < last; ++panel)
      held[half][panel] = load_or_zero(valid, from + 64 * panel + column, policy);
    held[half][last] = C::group_scales ? load_or_zero(valid, from + GroupedRow::scales_offset, policy)
                                       : load_or_zero(valid && C::latent + column < params.problem.key_dim,
                                                      from + C::latent + column, policy);
  }

  /// The loads can start only once their registers are free, so this brings their bytes to L2 first.
  __device__ __forceinline__ void prefetch(LaneRow next) const {
    const int bytes = C::group_scales ? grouped_row_bytes(params.problem.key_dim) : params.problem.key_dim;
    if ((next.valid >> lane_index() & 1) == 0) return;
#pragma unroll
    for (int line = 0; line < last / 2 + 2; line += 2)
      prefetch_to_l2(next.data + min((line + lane_index() / Rows::warp_rows) * line_bytes, bytes - 1));
  }

  __device__ void acquire_low() { shared.low_pipeline.producer_acquire(state); }

  __device__ __forceinline__ void begin_stage() {
    shared.high_pipeline.producer_acquire(state);
    acquire_low();
    if constexpr (C::group_scales) {
      // As if the latent's values came before the rope's.
      constexpr int shift = 2 * C::latent - GroupedRow::rope_offset;
      shared.keys[state.index].template copy<0, last>({held_row.data - shift, held_row.valid},
                                                      2 * params.problem.key_dim, params.policy());
    }
    shared.high_pipeline.full_barrier(state).arrive_on_cp_async();
    shared.low_pipeline.producer_commit(state);
    shared.high_pipeline.masks[state.index].set(held_row.valid);
  }

  __device__ __forceinline__ bool park_scales(int half) {
    return C::group_scales && shared.significands[state.index].park(half, held[half][last]);
  }

  __device__ __forceinline__ void convert(int half, int first_panel, int end_panel) {
    const uint32_t scales[4] = {held[half][last].x, held[half][last].y, held[half][last].z,
                                held[half][last].w};
#pragma unroll
    for (int panel = first_panel; panel < end_panel; ++panel) {
      const uint32_t powers = Significands::powers_of(scales[panel / 2 % 4]);
      shared.keys[state.index].store_converted(
          half * Rows::fp8_rows, panel, held[half][panel], [&](uint32_t word, int part) TURNOUT_INLINE {
            const uint32_t codes = e4m3_pair<C::type>(word, part);
            return C::group_scales ? Pair<C::type>::multiply(codes, powers) : codes;
          });
    }
  }
};

}  // namespace turnout::gpu::sm90::mla
