// The indexer of DeepSeek-V3.2, DeepSeek-V4 and GLM-5, which chooses the keys of `sparse_mla`.
#pragma once

#include "turnout/attention.h"

namespace turnout {

/// `keys`: bf16, fp16 or e4m3 [pages, page_size, dim]. `scales`: fp32 [pages, page_size], with e4m3 only.
/// Any strides will do, so both may be views of one buffer.
struct IndexCache {
  TensorView keys;
  std::optional<TensorView> scales;
};

struct IndexerOptions {
  /// `index_top_k` gives positions in the request, not the slots that `sparse_mla` takes.
  bool positions = false;
  std::string kernel;
  /// A power of two. Each key stands for this many tokens, and the token at position p sees the first
  /// (p + 1) / tokens_per_key keys. `kv_lens` still counts tokens; pages and results count keys.
  int tokens_per_key = 1;
};

/// out[t, s] = scales[s] * sum over h of weights[t, h] * relu(q[t, h] . keys[s]), or minus infinity where
/// token t does not see position s.
///
/// `q`: [tokens, heads, dim] in the keys' dtype, or in bf16 or fp16 over e4m3 keys.
/// `weights`: floating [tokens, heads]. `out`: fp32 [tokens, any number of positions].
void index_scores(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                  const PagedBatch& batch, const TensorView& out, const IndexerOptions& options = {},
                  Stream stream = nullptr);

/// Each token's best keys by those scores, in order of position, then -1. The earlier key wins a tie, and a
/// score of NaN or minus infinity is never chosen. `out`: int32 [tokens, top_k].
void index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                 const PagedBatch& batch, const TensorView& out, const TensorView& workspace,
                 const IndexerOptions& options = {}, Stream stream = nullptr);

Plan explain_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                         const PagedBatch& batch, int top_k, const IndexerOptions& options = {});

}  // namespace turnout
