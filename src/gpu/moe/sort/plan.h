// The host side of the sort, which every GPU back end starts with. It groups slots by expert, and divides
// each expert's slots into tiles. A slot's position is its index in that order; the intermediate and the slot
// outputs are stored by position.
#pragma once

#include <algorithm>

#include "base/calls/moe.h"

namespace turnout::gpu {

/// Some of one expert's slots: positions `first` to `first + count - 1`.
struct alignas(16) SlotTile {
  int32_t first;
  int32_t count;
  int16_t expert;
  /// An expert's tiles form groups, which kernels run side by side so that they share its weights in L2.
  uint8_t index_in_group;
  uint8_t group_size;
  /// Zeroed by the sort, for a kernel to count its progress in.
  int32_t progress;
};

inline constexpr int max_tile_group = 8;

/// Tiles hold at most `width` slots; all but an expert's last hold a multiple of `step`.
struct TileShape {
  int width;
  int step;

  [[nodiscard]] TURNOUT_HOST_DEVICE int tiles_for(int slots) const { return ceil_div(slots, width); }

  /// Tile `index` of an expert whose `slots` start at position `first`. They are as even as `step` allows.
  [[nodiscard]] TURNOUT_HOST_DEVICE SlotTile tile(int expert, int first, int slots, int index) const {
    const int tiles = tiles_for(slots);
    const int steps = ceil_div(slots, step);
    const int longer = steps % tiles;
    const int begin = step * (index * (steps / tiles) + (index < longer ? index : longer));
    const int room = step * (steps / tiles + (index < longer ? 1 : 0));
    const int in_group = index % max_tile_group;
    const int tiles_left = tiles - (index - in_group);
    return {first + begin,
            room < slots - begin ? room : slots - begin,
            static_cast<int16_t>(expert),
            static_cast<uint8_t>(in_group),
            static_cast<uint8_t>(tiles_left < max_tile_group ? tiles_left : max_tile_group),
            0};
  }
};

/// What the sort leaves in the workspace.
struct SortedSlots {
  /// [slots]: each slot's position, or -1 if it adds nothing.
  int32_t* positions;
  /// [slots]: the slot at each position.
  int32_t* order;
  /// Its `count` is the number of tiles, which follow it.
  SlotTile* header;

  [[nodiscard]] TURNOUT_HOST_DEVICE SlotTile* tiles() const { return header + 1; }

  static SortedSlots of(const MoeCall& call) {
    return {call.region<int32_t>(Region::positions), call.region<int32_t>(Region::order),
            call.region<SlotTile>(Region::tiles)};
  }
};

inline constexpr int sort_warps = 32;

/// One block routes and sorts a small batch. Routing fills an SM's issue slots, so more logits than this are
/// routed in a launch of their own.
inline constexpr int max_one_block_tokens = sort_warps;
inline constexpr int max_one_block_logits = 4096;

/// Up to here, it is quicker for each of a few blocks to count all the slots than to share their counts.
inline constexpr int max_recounted_slots = 16384;
inline constexpr int max_recounting_blocks = 32;

/// Past `max_recounted_slots`, this many blocks share their counts through the workspace.
inline int counting_blocks(const MoeProblem& problem) {
  return std::min(ceil_div(problem.slots(), 2048), 128);
}

/// An expert has at most one tile more than its slots would fill. A single token has a tile for each slot.
inline int max_slot_tiles(const MoeProblem& problem, TileShape shape) {
  return std::min(problem.slots(),
                  std::max(problem.top_k, problem.slots() / shape.width + problem.experts->count));
}

/// Routes, if the call has a router, then fills `SortedSlots::of(call)`. A call starts with this, or with
/// `launch_sort_fused`.
void launch_sort(const MoeCall& call, TileShape shape);

inline constexpr const char* sort_text = "sort the slots by expert; ";

inline void lay_out_sort(const MoeProblem& problem, TileShape shape, WorkspaceLayout& layout) {
  layout.add<int32_t>(Region::positions, problem.slots());
  layout.add<int32_t>(Region::counts, int64_t{counting_blocks(problem)} * problem.experts->count);
  layout.add<int32_t>(Region::order, problem.slots());
  layout.add<SlotTile>(Region::tiles, 1 + max_slot_tiles(problem, shape));
}

}  // namespace turnout::gpu
