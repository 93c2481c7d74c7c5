// The host side of MLA's three short launches: their sizes, and how many blocks share a token's keys.
#pragma once

#include "base/calls/absorbed_mla.h"

namespace turnout::gpu::sm90::absorbed_mla {

/// On an H200, these launches save a layer 9 us at one token and 4 at four, and lose 6 at eight.
inline constexpr int max_tokens = 4;
/// A lane looks at each.
inline constexpr int max_requests = 32;
inline constexpr int max_heads = 16;
/// Of a head's query without its rope part, and of its value.
inline constexpr int head_dim = 128;
inline constexpr int latent_dim = 512;
inline constexpr int rope_dim = 64;
inline constexpr int tile_keys = 32;

/// Of a block table's row. The separate calls are the faster for a long request, and at this length they win
/// about as much as they lose on a short one.
inline int max_keys(int tokens) { return (tokens == 1 ? 36 : 8) * 1024; }

/// The host does not know the lengths, so each token has enough blocks to draw memory's bandwidth. Those that
/// get no keys end at once.
inline int splits_of(const AbsorbedMlaProblem& problem) {
  return std::clamp(ceil_div(problem.max_keys, tile_keys), 1, problem.tokens == 1 ? 128 : 64);
}

void run(const AbsorbedMlaCall& call);

}  // namespace turnout::gpu::sm90::absorbed_mla
