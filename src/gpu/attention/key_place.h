#pragma once

#include "base/calls/attention.h"

namespace turnout::gpu {

/// Where a key lies in the cache. `page` is negative if it is to be skipped.
struct alignas(8) KeyPlace {
  int page;
  int offset;
};

/// The entry of a block table's row, or of a token's sparse indices, that places the key at `position`.
TURNOUT_HOST_DEVICE constexpr int key_entry(const AttentionProblem& problem, int position) {
  return problem.kind == AttentionKind::sparse_mla ? position : position / problem.page_size;
}

TURNOUT_HOST_DEVICE constexpr KeyPlace key_place(const AttentionProblem& problem, int position, int entry) {
  if (entry < 0) return {-1, 0};
  const bool sparse = problem.kind == AttentionKind::sparse_mla;
  const int page = sparse ? entry / problem.page_size : entry;
  return {page < problem.pages ? page : -1, (sparse ? entry : position) % problem.page_size};
}

}  // namespace turnout::gpu
