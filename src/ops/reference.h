// Each operation in plain float64, on host memory: the specification of what the kernels compute.
#pragma once

#include "base/calls/attention.h"
#include "base/calls/cache.h"
#include "base/calls/moe.h"

namespace turnout::reference {

/// Writes [tokens, hidden] contiguous values to `out`. Nothing is rounded, but 8-bit inputs by their rule.
void moe(const MoeProblem& problem, TokenRows x, const Choices& choices, double* out);

void route(const RouteCall& call);

/// Contiguous: [tokens, heads, value_dim] and [tokens, heads].
struct AttentionResult {
  double* values;
  double* lse;
};

/// These write to `out`, and not to the call's own output.
void attention(const AttentionCall& call, const AttentionResult& out);
void merge(const MergeCall& call, const AttentionResult& out);
void index_scores(const IndexerCall& call, double* out, int64_t columns);

void index_top_k(const IndexerCall& call);
void write_cache(const CacheWrite& call);

}  // namespace turnout::reference
