// The steps that every MoE kernel starts and ends with.
#pragma once

#include <span>

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu {

/// Routes, if the call has a router, then fills `SortedSlots::of(call)`. This is a call's first launch.
/// It also sets every bit of `blanked`, which is aligned to 16 bytes at both ends.
void launch_sort(const MoeCall& call, TileShape shape, std::span<uint8_t> blanked = {});

/// Sums each token's rows of `Region::slot_outputs` by their gates, in the order of its choices.
/// It reads the sort's result at once, so the kernel before it must not let it start before the sort has
/// ended.
void launch_combine(const MoeCall& call);

}  // namespace turnout::gpu
