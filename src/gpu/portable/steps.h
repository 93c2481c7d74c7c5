// The steps that every MoE kernel starts and ends with.
#pragma once

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu {

/// Routes, if the call has a router, then fills `SortedSlots::of(call)`. A call starts with this, or with
/// `launch_sort_beside`.
void launch_sort(const MoeCall& call, TileShape shape);

/// Whether the combine drops the slot outputs from L2 once it has read them. Each row must be whole lines.
inline bool discards_slot_outputs(const MoeCall& call) {
  constexpr int line_bytes = 128;
  // Fewer cost less to write back than to discard.
  constexpr int64_t least_bytes = 1 << 20;
  const int64_t row_bytes = int64_t{2} * call.problem.experts->hidden;
  return reinterpret_cast<uintptr_t>(call.region<void>(Region::slot_outputs)) % line_bytes == 0 &&
         row_bytes % line_bytes == 0 && row_bytes * call.problem.slots() >= least_bytes;
}

/// Sums each token's rows of `Region::slot_outputs` by their gates, in the order of its choices.
/// It reads the sort's result at once, so the kernel before it must not let it start before the sort has
/// ended.
void launch_combine(const MoeCall& call);

}  // namespace turnout::gpu
