// The host side of the short kernel: what it takes, and how many blocks share a token's keys.
#pragma once

#include <algorithm>

#include "base/calls/attention.h"

namespace turnout::gpu::sm90::short_attention {

inline constexpr int max_tokens = 8;
/// A lane looks at each.
inline constexpr int max_requests = 32;
inline constexpr int tile_heads = 8;
inline constexpr int tile_keys = 16;
inline constexpr int max_cluster = 16;
/// So many SMs can draw all of memory's bandwidth.
inline constexpr int saturating_blocks = 64;

TURNOUT_HOST_DEVICE constexpr int warps_for(int dim) { return dim == 64 ? 12 : 6; }

/// A cluster takes up to eight query heads of one KV head and token.
struct Grid {
  int head_tiles;
  int cluster;
  /// The most keys that a query may see.
  int keys;

  [[nodiscard]] int token_blocks(const AttentionProblem& problem) const {
    return problem.kv_heads * head_tiles * cluster;
  }

  static Grid of(const AttentionProblem& problem, const DeviceFacts& device) {
    // A part of the card may have too few neighbouring SMs for a large cluster.
    const int largest = device.multiprocessors >= 100 ? max_cluster : 2;
    Grid grid{ceil_div(problem.group(), tile_heads), 1,
              problem.window > 0 ? std::min(problem.window, problem.max_keys) : problem.max_keys};
    while (grid.cluster < largest && grid.token_blocks(problem) < saturating_blocks &&
           grid.cluster * warps_for(problem.key_dim) * tile_keys < grid.keys) {
      grid.cluster *= 2;
    }
    return grid;
  }
};

void run(const AttentionCall& call);

}  // namespace turnout::gpu::sm90::short_attention
