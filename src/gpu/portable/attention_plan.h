// The host side of the portable attention and indexer kernels, which run every problem.
#pragma once

#include <algorithm>

#include "common/attention_call.h"
#include "common/indexer_call.h"
#include "gpu/attention/arguments.h"
#include "gpu/portable/flash_plan.h"

namespace turnout::gpu::portable {

inline void lay_out_attention(const AttentionProblem& problem, const DeviceFacts& device,
                              WorkspaceLayout& layout) {
  Partials::lay_out(problem, Partials::rows_of(problem, flash_shape(problem).tile()),
                    flash_blocks(problem, device), layout);
  lay_out_segments(problem, flash_blocks(problem, device), flash_shape(problem).segment_floats(), layout);
}

void run_attention(const AttentionCall& call);

/// `index_top_k` scores this many tokens at a time.
inline int indexer_piece_tokens(const IndexerProblem& problem) {
  constexpr int max_scores = 1 << 26;
  return std::min(problem.tokens, std::max(1, max_scores / std::max(problem.max_keys, 1024)));
}

inline void lay_out_indexer(const IndexerProblem& problem, const DeviceFacts& /*device*/,
                            WorkspaceLayout& layout) {
  if (problem.top_k > 0)
    layout.add<float>(Region::scores, int64_t{indexer_piece_tokens(problem)} * round_up(problem.max_keys, 4));
}

/// Launches, after all earlier work, a kernel that writes each of `rows`' tokens' scores at the positions
/// that it sees below `rows.columns`: minus infinity for a skipped key. It leaves the other columns alone.
using ScoreLauncher = void (*)(const IndexerCall& call, const ScoreRows& rows);

/// A block's shared memory is at most this, in the scoring and in the choice of keys.
inline constexpr int indexer_shared_bytes = 58 * 1024;

void launch_scores(const IndexerCall& call, const ScoreRows& rows);

/// The scores by `launch`, then the choice of keys or the filling of unseen columns.
void run_indexer(const IndexerCall& call, ScoreLauncher launch_scoring);

}  // namespace turnout::gpu::portable
