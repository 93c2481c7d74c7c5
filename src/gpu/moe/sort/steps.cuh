// The steps of a counting sort of slots by expert, which its kernels share.
//
// Each thread block owns a range of slots. It learns from the counts where its own begin, and places them.
// The order within an expert varies from run to run, but no result depends on it: each slot is a column of
// its own in both GEMMs.
#pragma once

#include "gpu/moe/sort/plan.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu {

inline constexpr int sort_threads = sort_warps * warp_size;
static_assert(sort_threads >= max_experts, "a thread for each expert");

struct Sort {
  Sort(const MoeCall& call, TileShape tile_shape, int block_count)
      : choices(call.choices),
        plain_ids(choices.ids.dtype == DType::int32 && choices.ids.column_stride == 1 &&
                  choices.ids.row_stride == call.problem.top_k),
        map(call.problem.experts->map),
        sorted(SortedSlots::of(call)),
        shape(tile_shape),
        top_k(call.problem.top_k),
        slots(call.problem.slots()),
        blocks(block_count),
        block_slots(ceil_div(slots, blocks)) {}

  Choices choices;
  /// Contiguous int32, as a router writes them. Instructions bound the sort, and these take a third as many.
  bool plain_ids;
  ExpertMap map;
  SortedSlots sorted;
  TileShape shape;
  FastDivmod top_k;
  int slots;
  int blocks;
  int block_slots;

  /// This block's range.
  [[nodiscard]] __device__ int first_slot() const { return static_cast<int>(blockIdx.x) * block_slots; }
  [[nodiscard]] __device__ int end_slot() const { return min(first_slot() + block_slots, slots); }

  /// Calls `body(slot, local expert or -1)` with a range of slots, shared among the block's threads. Up to
  /// `InFlight` - 1 slots past the range come too, with -1.
  template <int InFlight, class Body>
  __device__ __forceinline__ void for_each_slot(int first, int end, Body body) const {
    const auto walk = [&](auto id_of) TURNOUT_INLINE {
      const auto step = static_cast<int>(blockDim.x);
#pragma unroll 1
      for (int slot = first + thread_index(); slot < end; slot += InFlight * step) {
        decltype(id_of(0)) ids[InFlight];
#pragma unroll
        for (int i = 0; i < InFlight; ++i) ids[i] = slot + i * step < end ? id_of(slot + i * step) : -1;
        int experts[InFlight];
#pragma unroll
        for (int i = 0; i < InFlight; ++i) experts[i] = map.local(ids[i]);
#pragma unroll
        for (int i = 0; i < InFlight; ++i) body(slot + i * step, experts[i]);
      }
    };
    if (plain_ids) return walk([&](int slot) { return static_cast<const int32_t*>(choices.ids.data)[slot]; });
    walk([&](int slot) {
      const int token = top_k.divide(slot);
      return choices.id(token, slot - token * top_k.value());
    });
  }
};

struct Starts {
  int slot;
  int tile;
};

/// Thread e passes the number of expert e's slots: in all, and in the blocks before this one. Leaves this
/// block's first position for each expert in `cursors`. The blocks share the writing of the tiles.
__device__ inline void make_tiles(const Sort& sort, int slots, int earlier_slots, int* cursors) {
  __shared__ Starts warp_totals[sort_warps];
  const int expert = thread_index();
  const int warp = warp_index();
  const int last_expert = max(sort.map.local_count - 1, 0);
  const bool has_experts = warp * warp_size <= last_expert;
  int tiles = 0;
  Starts ends{};
  if (has_experts) {
    tiles = slots <= sort.shape.width ? min(slots, 1) : sort.shape.tiles_for(slots);
    ends = {warp_inclusive_sum(slots), warp_inclusive_sum(tiles)};
    if (lane_index() == warp_size - 1) warp_totals[warp] = ends;
  }
  __syncthreads();
  if (has_experts) {
    const Starts earlier = lane_index() < warp ? warp_totals[lane_index()] : Starts{0, 0};
    const Starts starts{ends.slot - slots + warp_sum(earlier.slot),
                        ends.tile - tiles + warp_sum(earlier.tile)};
    cursors[expert] = starts.slot + earlier_slots;
    if (tiles == 1) {  // the usual case at decode, with no divisions
      if (blockIdx.x == 0)
        sort.sorted.tiles()[starts.tile] = {starts.slot, slots, static_cast<int16_t>(expert), 0, 1, 0};
    } else {
      for (int index = static_cast<int>(blockIdx.x); index < tiles; index += sort.blocks)
        sort.sorted.tiles()[starts.tile + index] = sort.shape.tile(expert, starts.slot, slots, index);
    }
    if (blockIdx.x == 0 && expert == last_expert) *sort.sorted.header = {0, starts.tile + tiles, 0, 0, 0, 0};
  }
  __syncthreads();
}

__device__ inline void place_slot(const Sort& sort, int slot, int expert, int* cursors) {
  const int position = expert >= 0 ? atomicAdd(cursors + expert, 1) : -1;
  sort.sorted.positions[slot] = position;
  if (expert >= 0) sort.sorted.order[position] = slot;
}

__device__ inline void place_own_slots(const Sort& sort, int* cursors) {
  sort.for_each_slot<1>(sort.first_slot(), sort.end_slot(), [&](int slot, int expert) TURNOUT_INLINE {
    place_slot(sort, slot, expert, cursors);
  });
}

/// One token's slots need no sorting: each is a tile. Lane j passes the expert of slot j.
__device__ inline void place_single_token(const Sort& sort, int expert) {
  const int slot = lane_index();
  const uint32_t real = ballot(expert >= 0);
  const int position = expert >= 0 ? __popc(real & ((1U << slot) - 1)) : -1;
  if (slot == 0) *sort.sorted.header = {0, static_cast<int32_t>(__popc(real)), 0, 0, 0, 0};
  if (slot < sort.slots) sort.sorted.positions[slot] = position;
  if (expert < 0) return;
  sort.sorted.order[position] = slot;
  sort.sorted.tiles()[position] = {position, 1, static_cast<int16_t>(expert), 0, 1, 0};
}

}  // namespace turnout::gpu
