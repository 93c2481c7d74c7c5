// The order in which the indexer chooses keys, and which keys a token sees.
#pragma once

#include "base/calls/indexer.h"

namespace turnout::gpu {

/// The sort key: higher for a better score, then for an earlier index, so no two of a row are equal.
TURNOUT_HOST_DEVICE inline uint64_t rank_of(float score, int index) {
  const uint32_t bits = bits_of(score + 0.0F);  // -0 ties with 0
  const uint32_t key = bits >= 0x80000000U ? ~bits : bits | 0x80000000U;
  return score > -INFINITY ? uint64_t{key} << 32 | ~static_cast<uint32_t>(index) : 0;
}

/// Only NaN and minus infinity, which are never chosen, rank below this.
inline constexpr uint64_t min_rank = uint64_t{1} << 32;

/// The lowest score that can reach `rank`.
TURNOUT_HOST_DEVICE inline float min_score(uint64_t rank) {
  constexpr uint32_t lowest_key = 0x00800000U;
  const auto key = static_cast<uint32_t>(rank >> 32);
  return float_from_bits(key >= 0x80000000U ? key & 0x7FFFFFFFU : ~(key > lowest_key ? key : lowest_key));
}

struct SeenKeys {
  const int32_t* pages = nullptr;
  int count = 0;
};

TURNOUT_HOST_DEVICE inline SeenKeys keys_seen_by(const IndexerProblem& problem, const Requests& requests,
                                                 int token) {
  if (problem.requests == 0) return {};
  int index = 0;
  for (int end = problem.requests; end - index > 1;) {
    const int middle = index + (end - index) / 2;
    if (requests.query_starts[middle] <= token) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const Request request = requests.at(index, problem.tokens);
  const int query = token - request.first_token;
  if (query < 0 || query >= request.queries) return {};
  return {requests.pages_of(index),
          visible_keys(requests.last_key(request.first_position + query), 0, problem.max_keys).end};
}

}  // namespace turnout::gpu
