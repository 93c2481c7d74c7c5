// The host side of the MLA kernel: the sizes that it is built for, and its tile.
#pragma once

#include "gpu/attention/sm90/plan.h"

namespace turnout::gpu::sm90::mla {

inline constexpr int max_rope = 64;
inline constexpr AttentionTile tile{.rows = 64, .keys = 64, .overhead = 96, .min_range_cost = 64};
/// For `takes_key_lists`. Costs are whole tiles, so the shortest ranges never cross requests. On an H200,
/// that takes 4 tokens of 64 heads from 15.0 to 12.4 us.
inline constexpr AttentionTile lists_tile{.rows = 64, .keys = 64, .overhead = 64, .min_range_cost = 64};

void run(const AttentionCall& call);

}  // namespace turnout::gpu::sm90::mla
