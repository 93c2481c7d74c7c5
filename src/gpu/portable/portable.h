// The host side of the portable MoE kernel, which runs every problem.
#pragma once

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu::portable {

inline constexpr TileShape tile_shape{16, 1};

void run_moe(const MoeCall& call);

}  // namespace turnout::gpu::portable
