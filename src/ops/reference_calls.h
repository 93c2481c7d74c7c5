// Each operation with the public call's arguments and checks, run by src/reference.
#pragma once

#include "turnout/turnout.h"

namespace turnout {

/// `moe` by the float64 reference. All is on the CPU, and `out` is contiguous fp64 [tokens, hidden].
void reference_moe(const TensorView& x, const Experts& experts, const TensorView& ids,
                   const TensorView& gates, const TensorView& out, bool gate_input = false);

/// `route` by the float64 reference, on the CPU.
void reference_route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
                     const RouteOptions& options = {});

/// Attention and the indexer. All is on the CPU. Floating outputs are contiguous fp64, and an
/// `AttentionOutput` needs its `lse`.
void reference_attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                         const PagedBatch& batch, const AttentionOutput& out,
                         const AttentionOptions& options);
void reference_mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch,
                   const AttentionOutput& out, const MlaOptions& options);
void reference_sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                          const AttentionOutput& out, const MlaOptions& options);
void reference_merge_attention(const AttentionOutput& first, const AttentionOutput& second,
                               const AttentionOutput& out);
void reference_index_scores(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                            const PagedBatch& batch, const TensorView& out);
void reference_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                           const PagedBatch& batch, const TensorView& out, bool positions = false);

/// The cache writes, one value at a time. Their rules are in fp32, so every back end stores these bytes.
void reference_write_kv_cache(const TensorView& k, const TensorView& v, const TensorView& k_cache,
                              const TensorView& v_cache, const TensorView& slots,
                              const std::optional<TensorView>& k_scale = {},
                              const std::optional<TensorView>& v_scale = {});
void reference_write_mla_cache(const TensorView& latent, const TensorView& rope, const TensorView& cache,
                               const TensorView& slots, const std::optional<TensorView>& cache_scale = {});
void reference_write_index_cache(const TensorView& keys, const IndexCache& cache, const TensorView& slots,
                                 bool round_scales = false);

}  // namespace turnout
