// What comes before a Hopper kernel's products: the sort, and the chores that share its launch.
#pragma once

#include <span>

#include "gpu/moe/sm90/inputs.h"
#include "gpu/moe/sort/plan.h"

namespace turnout::gpu::sm90 {

/// Also copies x under FP8 inputs, and sets every bit of `blanked`, which is aligned to 16 bytes at both
/// ends.
void launch_decode_prelude(const MoeCall& call, InputOrder order, std::span<uint8_t> blanked);

/// Also copies x, unless the weights are dense.
void launch_prefill_prelude(const MoeCall& call, InputOrder order);

}  // namespace turnout::gpu::sm90
