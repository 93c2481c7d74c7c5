// The sizes of the device sort, which groups slots by expert and cuts each expert's run into tiles.
#pragma once

#include <algorithm>

#include "common/moe_call.h"

namespace turnout::gpu {

/// Up to a tile's width of one expert's slots: `order[first]` to `order[first + count - 1]`.
struct alignas(16) SlotTile {
  int32_t expert;
  int32_t first;
  int32_t count;
  /// Of the tiles of this expert: this one's index in the low half, and their number in the high half.
  int32_t place;
};

/// The most blocks that count slots, each into its own row of `Region::counts`.
inline constexpr int max_count_blocks = 128;

/// Each expert with slots has at most one tile that its slots do not pay for in full.
inline int max_slot_tiles(const MoeProblem& problem, int tile_slots) {
  return std::min(problem.slots(), problem.slots() / tile_slots + problem.experts->count);
}

/// `tile_slots` is the narrowest that the kernel may ask for.
inline void lay_out_sort(const MoeProblem& problem, int tile_slots, WorkspaceLayout& layout) {
  layout.add<int32_t>(Region::slot_experts, problem.slots());
  layout.add<int32_t>(Region::counts,
                      int64_t{std::min(problem.tokens, max_count_blocks)} * problem.experts->count);
  layout.add<int32_t>(Region::order, problem.slots());
  // The first entry holds the number of tiles, as its `count`.
  layout.add<SlotTile>(Region::tiles, 1 + max_slot_tiles(problem, tile_slots));
}

}  // namespace turnout::gpu
