// The steps that every MoE kernel starts and ends with.
#pragma once

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu {

/// Routes, if the call has a router, then fills `SortedSlots::of(call)`. This is a call's first launch.
void launch_sort(const MoeCall& call, TileShape shape);

/// Sums each token's rows of `Region::slot_outputs` by their gates, in the order of its choices.
/// It reads the sort's result at once, so the kernel before it must not let it start before the sort has
/// ended.
void launch_combine(const MoeCall& call);

}  // namespace turnout::gpu
