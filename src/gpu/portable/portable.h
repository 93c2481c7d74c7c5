// The host side of the portable MoE kernel, which runs every problem.
#pragma once

#include "common/moe_call.h"
#include "gpu/portable/sort_plan.h"

namespace turnout::gpu::portable {

/// One block multiplies `tile_rows` rows of a weight by up to `tile_slots` slots of its expert.
inline constexpr int tile_rows = 64;
inline constexpr int tile_slots = 32;

void run_moe(const MoeCall& call);

}  // namespace turnout::gpu::portable
