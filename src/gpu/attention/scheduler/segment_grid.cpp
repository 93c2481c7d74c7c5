#include "gpu/attention/scheduler/segment_grid.h"

namespace turnout::gpu {
namespace {

/// Holds 32 tokens of 128 MLA heads, over a block table of 160k keys.
constexpr int64_t max_spread_bytes = int64_t{128} << 20;

/// A segment costs a prefill about as much as 400 more keys. So the shortest are as long as still gives a
/// decode of 32 requests a segment for each SM: over 4k keys, or for sparse MLA over 2k.
int shortest_bits(const AttentionProblem& problem) {
  if (problem.kind == AttentionKind::sparse_mla) return problem.heads > 64 ? 10 : 9;
  return problem.kv_heads >= 4 ? 11 : 10;
}

}  // namespace

SegmentGrid SegmentGrid::of(const AttentionProblem& problem) {
  const int longest = max_segment_bits(problem.dtype);
  if (!problem.batch_invariant || (problem.window > 0 && problem.window <= 1 << longest)) return {};
  // DeepSeek-V4's lists are short, and Hopper's kernels for them have no segments.
  if (problem.kind == AttentionKind::sparse_mla &&
      (problem.extra_start > 0 || problem.key_dim == problem.value_dim)) {
    return {longest, longest};
  }
  return {shortest_bits(problem), longest};
}

int64_t max_spread_rows(const AttentionProblem& problem, int card_rows) {
  const int segments = SegmentGrid::of(problem).count_below(problem.max_keys);
  if (segments == 1) return 0;
  const int64_t rows = std::min(problem.tokens * problem.heads, card_rows);
  return std::min(rows * segments, max_spread_bytes / 2 / problem.value_dim);
}

int spread_segments_of(const AttentionProblem& problem, int card_rows) {
  const int segments = SegmentGrid::of(problem).count_below(problem.max_keys);
  return int64_t{problem.tokens} * problem.heads * segments <= max_spread_rows(problem, card_rows) ? segments
                                                                                                   : 0;
}

}  // namespace turnout::gpu
