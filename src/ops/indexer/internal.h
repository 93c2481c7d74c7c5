// What the Python binding and the tests call, beyond the public API.
#pragma once

#include "base/device_facts.h"
#include "ops/access.h"
#include "turnout/indexer.h"

namespace turnout {

/// `index_top_k`, with a workspace that is asked for once the plan is known.
void run_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                     const PagedBatch& batch, const TensorView& out, const WorkspaceSource& workspace,
                     const IndexerOptions& options, Stream stream);

/// `explain_index_top_k` for a device that need not be present.
Plan explain_index_top_k_on(const DeviceFacts& device, const TensorView& q, const TensorView& weights,
                            const IndexCache& cache, const PagedBatch& batch, int top_k,
                            const IndexerOptions& options);

/// The float64 reference. All is on the CPU, and the scores are contiguous fp64.
void reference_index_scores(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                            const PagedBatch& batch, const TensorView& out, int tokens_per_key = 1);
void reference_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                           const PagedBatch& batch, const TensorView& out, bool positions = false,
                           int tokens_per_key = 1);

}  // namespace turnout
