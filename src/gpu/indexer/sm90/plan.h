// The host side of Hopper's indexer.
#pragma once

#include "gpu/indexer/plan.h"

namespace turnout::gpu::sm90::indexer {

inline constexpr int dim = 128;
inline constexpr AttentionTile tile{.rows = 256, .keys = 128, .overhead = 256, .min_range_cost = 256};

void launch_scores(const IndexerCall& call, const ScoreRows& rows);

}  // namespace turnout::gpu::sm90::indexer
