// The host side of the indexer. Each back end has its own scoring kernel, and all use one top-k kernel.
#pragma once

#include "base/calls/indexer.h"
#include "gpu/attention/scheduler/stream_k.h"

namespace turnout::gpu {

/// `index_top_k` scores this many tokens at a time, which bounds its workspace.
inline int indexer_chunk_tokens(const IndexerProblem& problem) {
  constexpr int max_scores = 1 << 26;
  return std::min(problem.tokens, std::max(1, max_scores / std::max(problem.max_keys, 1024)));
}

inline void lay_out_indexer(const IndexerProblem& problem, const DeviceFacts& /*device*/,
                            WorkspaceLayout& layout) {
  if (problem.top_k > 0)
    layout.add<float>(Region::scores, int64_t{indexer_chunk_tokens(problem)} * round_up(problem.max_keys, 4));
}

/// Launches, after all earlier work, a kernel that scores each token of `rows` against the keys that it sees
/// below `rows.columns`. A skipped key scores minus infinity. The other columns are left alone.
using ScoreLauncher = void (*)(const IndexerCall& call, const ScoreRows& rows);

/// Scoring is scheduled as attention over one KV head, with `token_rows` query rows for each token.
inline StreamKSchedule scoring_schedule(const IndexerCall& call, const ScoreRows& rows, int token_rows,
                                        AttentionTile tile, int blocks) {
  const AttentionProblem problem{.tokens = call.problem.tokens,
                                 .requests = call.problem.requests,
                                 .heads = token_rows,
                                 .kv_heads = 1,
                                 .max_keys = std::min(call.problem.max_keys, rows.columns)};
  StreamKSchedule schedule = StreamKSchedule::of(problem, call.requests, tile, blocks);
  schedule.first_token = rows.first_token;
  schedule.end_token = rows.end_token;
  return schedule;
}

/// The most shared memory that the portable scoring kernel and the top-k kernel may use.
inline constexpr int indexer_shared_bytes = 58 * 1024;

/// Scores, and then either selects the top k or fills the unseen columns with minus infinity.
void run_indexer(const IndexerCall& call, ScoreLauncher launch_scoring);

inline std::string top_k_text(const IndexerProblem& problem) {
  if (problem.top_k == 0) return "";
  const int chunk_tokens = indexer_chunk_tokens(problem);
  return "; select each token's top-k keys by radix select" +
         (chunk_tokens < problem.tokens ? "; in chunks of " + std::to_string(chunk_tokens) + " tokens" : "");
}

template <ScoreLauncher Launch>
void run_indexer(const IndexerCall& call) {
  run_indexer(call, Launch);
}

namespace portable {
void launch_scores(const IndexerCall& call, const ScoreRows& rows);
}

}  // namespace turnout::gpu
