// The host side of the indexer. Its back ends differ in how they score, and choose keys alike.
#pragma once

#include <algorithm>

#include "base/calls/indexer.h"

namespace turnout::gpu {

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

/// The scores by `launch`, then the choice of keys or the filling of unseen columns.
void run_indexer(const IndexerCall& call, ScoreLauncher launch_scoring);

inline std::string choice_text(const IndexerProblem& problem) {
  if (problem.top_k == 0) return "";
  const int piece_tokens = indexer_piece_tokens(problem);
  return "; choose each token's keys by radix selection" +
         (piece_tokens < problem.tokens ? "; all that for each " + std::to_string(piece_tokens) + " tokens"
                                        : "");
}

template <ScoreLauncher Launch>
void run_indexer(const IndexerCall& call) {
  run_indexer(call, Launch);
}

namespace portable {
void launch_scores(const IndexerCall& call, const ScoreRows& rows);
}

}  // namespace turnout::gpu
