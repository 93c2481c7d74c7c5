// The host side of the gather kernel: the sizes that it is built for.
#pragma once

#include "gpu/attention/sm90/plan.h"

namespace turnout::gpu::sm90::gather {

inline constexpr int tile_keys = 16;
inline constexpr int max_heads = 16;

void run(const AttentionCall& call);

}  // namespace turnout::gpu::sm90::gather
