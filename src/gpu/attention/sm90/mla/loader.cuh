// How the wide MLA kernel's first warpgroup fills a stage.
#pragma once

#include "gpu/attention/sm90/mla/storage.cuh"

namespace turnout::gpu::sm90::mla {

template <class C>
struct Loader {
  using Rows = typename C::Rows;
  static constexpr int lag = 0;

  const Wide& attention;
  SharedStorage<C>& shared;
  PipelineState<C::stages> at = {};

  static __device__ int own_key_row() { return Rows::own_row(); }

  __device__ void load_queries(const Piece& piece) {
    shared.queries.template copy<C::latent_blocks>(own_query(attention, piece.rows, Rows::own_row()),
                                                   2 * attention.problem.key_dim);
  }

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    shared.ring.empty[at.index].wait(at.phase ^ 1);
    shared.ring.masks[at.index].set(key.present);
    fetch<C::late_blocks, Rows::blocks>(key, shared.ring.full[at.index]);
    shared.late.empty[at.index].wait(at.phase ^ 1);
    fetch<0, C::late_blocks>(key, shared.late.full[at.index]);
    at.advance();
  }

  template <int First, int End>
  __device__ __forceinline__ void fetch(const OwnKey& key, Mbarrier& full) {
    attention.key_boxes.fetch<C::latent_blocks, First, End>(
        shared.keys[at.index], attention.keys, attention.problem.key_dim, key, 0, full, attention.policy());
  }
};

/// Shared memory has no room for a third tile, so FP8 codes wait in registers: half a tile's are on their way
/// while the other half's are widened.
template <class C>
struct Fp8Loader : Loader<C> {
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int last = C::latent_blocks;
  static constexpr int coded_blocks = C::grouped ? last : last + 1;
  static_assert(Rows::warp_rows == 2 * Rows::staged_rows);

  /// By block. The last is the rope's codes, or the latent's scales if `C::grouped`.
  uint4 held[2][last + 1] = {};
  OwnRow held_row = {};

  /// A wait for one load is a wait for all, so each half is used once before the other's loads start.
  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool finishes) {
    const OwnRow next = key.in(this->attention.keys);
    if (!finishes) {
      prefetch(next);
      held_row = next;
      return load(0);
    }
    load(1);
    prefetch(next);
    begin_stage();
    bool has_remainder = keep_scales(0);
    widen(0, 0, coded_blocks);
    // The second half is first used here: by its scales, or if it has none, by its first block.
    has_remainder |= keep_scales(1);
    constexpr int early = C::grouped ? 0 : 1;
    widen(1, 0, early);
    // Each wait returns at once. Its branch keeps ptxas from moving the loads.
    wait_for_stage();
    held_row = next;
    load(0);
    wait_for_stage();
    widen(1, early, coded_blocks);
    if constexpr (C::grouped) this->shared.remainders[this->at.index].finish(has_remainder);
    fence_proxy_async();
    this->shared.ring.full[this->at.index].arrive();
    this->shared.late.full[this->at.index].arrive();
    this->at.advance();
  }

  __device__ __forceinline__ void load(int half) {
    const int column = lane_index() % 4 * chunk_bytes;
    const uint64_t policy = this->attention.policy();
    const int row = half * Rows::staged_rows + lane_index() / 4;
    const uint8_t* from = held_row.of_lane(row);
    const bool present = (held_row.present >> row & 1) != 0;
#pragma unroll
    for (int block = 0; block < last; ++block)
      held[half][block] = load_or_zero(present, from + 64 * block + column, policy);
    held[half][last] = C::grouped
                           ? load_or_zero(present, from + GroupedRow::scales_offset, policy)
                           : load_or_zero(present && C::latent + column < this->attention.problem.key_dim,
                                          from + C::latent + column, policy);
  }

  /// So that the loads, which can start only once the registers are free, find their bytes in L2.
  __device__ __forceinline__ void prefetch(OwnRow next) const {
    const int bytes =
        C::grouped ? grouped_row_bytes(this->attention.problem.key_dim) : this->attention.problem.key_dim;
    if ((next.present >> lane_index() & 1) == 0) return;
#pragma unroll
    for (int line = 0; line < last / 2 + 2; line += 2)
      prefetch_to_l2(next.data + min((line + lane_index() / Rows::warp_rows) * block_row_bytes, bytes - 1));
  }

  __device__ void wait_for_stage() { this->shared.late.empty[this->at.index].wait(this->at.phase ^ 1); }

  __device__ __forceinline__ void begin_stage() {
    auto& shared = this->shared;
    const int stage = this->at.index;
    shared.ring.empty[stage].wait(this->at.phase ^ 1);
    wait_for_stage();
    if constexpr (C::grouped) {
      // As if the latent's values came before the rope's.
      constexpr int shift = 2 * C::latent - GroupedRow::rope_offset;
      shared.keys[stage].template copy<0, last>({held_row.data - shift, held_row.present},
                                                2 * this->attention.problem.key_dim,
                                                this->attention.policy());
    }
    shared.ring.full[stage].arrive_on_cp_async();
    shared.late.full[stage].arrive();
    shared.ring.masks[stage].set(held_row.present);
  }

  __device__ __forceinline__ bool keep_scales(int half) {
    return C::grouped && this->shared.remainders[this->at.index].keep(half, held[half][last]);
  }

  __device__ __forceinline__ void widen(int half, int first_block, int end_block) {
    const uint32_t scales[4] = {held[half][last].x, held[half][last].y, held[half][last].z,
                                held[half][last].w};
#pragma unroll
    for (int block = first_block; block < end_block; ++block) {
      const uint32_t powers = Remainders::powers_of(scales[block / 2 % 4]);
      this->shared.keys[this->at.index].store_widened(
          half * Rows::staged_rows, block, held[half][block], [&](uint32_t word, int part) TURNOUT_INLINE {
            const uint32_t codes = e4m3_pair<C::type>(word, part);
            return C::grouped ? Pair<C::type>::multiply(codes, powers) : codes;
          });
    }
  }
};

}  // namespace turnout::gpu::sm90::mla
