// The copy of x that prefill reads, for formats that cannot take it as it is.
#pragma once

#include "common/moe_call.h"

namespace turnout::gpu::sm90::prefill {

/// Fills `Region::inputs` in the order of `stored_column`. Call it after the sort.
void launch_reorder(const MoeCall& call, int weight_bits);

/// Fills `Region::inputs` with e4m3 codes and `Region::input_scales` with their scales. Call it after the
/// sort.
void launch_rounding(const MoeCall& call);

}  // namespace turnout::gpu::sm90::prefill
