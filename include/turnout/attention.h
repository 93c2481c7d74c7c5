#pragma once

#include <optional>
#include <string>

#include "turnout/plan.h"
#include "turnout/tensor.h"

namespace turnout {

/// Which tokens are each request's queries, and where its keys lie. All are int32.
///
/// Under the causal mask, query i of a request with n queries sits at position kv_lens - n + i, and sees no
/// later key. A key whose page id is outside the cache, or that lies past the table's end, is skipped. A
/// token before the first request or after the last sees no key.
struct PagedBatch {
  TensorView block_table;   ///< [requests, pages of the longest]
  TensorView query_starts;  ///< [requests + 1], ascending
  TensorView kv_lens;       ///< [requests], the new tokens included
  /// [requests]. With it, `block_table` is one flat list, and this says where each request's pages begin. A
  /// length that would pass the list's end is clamped to fit.
  std::optional<TensorView> page_starts = std::nullopt;
};

/// `values`: q's dtype, [tokens, heads, value_dim]. `lse`: fp32 [tokens, heads], the natural logarithm of
/// the softmax's denominator, the sink included. A query that sees no key gives zeros, and an
/// `lse` of its sink, or of minus infinity without one.
struct AttentionOutput {
  TensorView values;
  std::optional<TensorView> lse;
};

struct AttentionOptions {
  /// Multiplies q . k. Positive and finite.
  float scale = 0;
  /// A query sees this many keys, its own the last. 0: all before it.
  int window = 0;
  /// A scaled score s becomes softcap * tanh(s / softcap). 0: none.
  float softcap = 0;
  /// Floating [heads]: one more logit in each head's denominator, neither scaled nor capped.
  std::optional<TensorView> sinks;
  /// fp32, one value or [kv_heads]: what an e4m3 cache's codes are multiplied by. Absent: 1.
  std::optional<TensorView> k_scale;
  std::optional<TensorView> v_scale;
  /// Forces the kernel of this name; one that does not apply is refused. Empty: the plan chooses.
  std::string kernel;
  /// If false, each query sees all its request's keys, however few they are. `window` must then be 0.
  bool causal = true;
  /// A token's bits are the same in any batch, in prefill and in decode, however its prompt was chunked.
  bool batch_invariant = false;
};

/// A second cache for `sparse_mla`, with the first one's rows and scale and pages of any size, and each
/// token's keys in it. DeepSeek-V4 has its window in one cache and its compressed keys in the other.
struct ExtraKeys {
  TensorView cache;
  TensorView indices;
  std::optional<TensorView> lengths = std::nullopt;
};

struct MlaOptions {
  float scale = 0;
  /// A cached row's first `latent` values are its value; the whole row is its key.
  int latent = 512;
  std::optional<TensorView> sinks;
  /// fp32, one value, for an e4m3 cache. Absent: 1.
  std::optional<TensorView> cache_scale;
  std::string kernel;
  /// The queries' rope part, [tokens, heads, rope]. With it, `q` is only [tokens, heads, latent].
  std::optional<TensorView> q_rope = std::nullopt;
  /// Only for `sparse_mla`. int32 [tokens]: how many of each token's indices count. Absent: all.
  std::optional<TensorView> lengths = std::nullopt;
  /// Only for `sparse_mla`. One softmax covers the keys of both caches.
  std::optional<ExtraKeys> extra = std::nullopt;
  /// As for `attention`.
  bool batch_invariant = false;
};

/// Rotary position embedding.
struct Rope {
  /// Floating [rows, rotary_dim]: each position's cosines, then its sines. A head's first `rotary_dim`
  /// channels, a multiple of 16, are rotated.
  TensorView cos_sin;
  /// int32 or int64 [tokens]: each token's row. One outside the table gives NaN. Absent: token t has row t.
  std::optional<TensorView> positions = std::nullopt;
  /// Channel 2i pairs with 2i + 1, and not channel i with i + rotary_dim / 2.
  bool interleaved = false;
};

/// A step's keys and values as the projection left them, and what happens to them and to the queries.
struct NewTokens {
  /// As for `write_kv_cache`.
  TensorView k;
  TensorView v;
  TensorView slots;
  Rope rope;
  /// q's dtype [key_dim]: the weights of an RMSNorm of each head, before the rotation.
  std::optional<TensorView> q_norm = std::nullopt;
  std::optional<TensorView> k_norm = std::nullopt;
  float epsilon = 1e-6F;
};

/// Attention over a paged cache, for any mix of prefill and decode.
///
/// `q`: bf16 or fp16 [tokens, heads, key_dim]. `k_cache`, `v_cache`: q's dtype or e4m3, [pages, page_size,
/// kv_heads, key_dim or value_dim]. Each last dimension is contiguous and 16-byte aligned.
/// `workspace`: uint8 [at least `Plan::workspace_bytes`], 16-byte aligned, holding anything.
/// On a GPU this only launches work on `stream`, and a captured graph follows new lengths and tables.
void attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
               const PagedBatch& batch, const AttentionOutput& out, const TensorView& workspace,
               const AttentionOptions& options, Stream stream = nullptr);

/// Normalises and rotates `q` and the new keys, writes those and the new values to the caches, and then
/// attends as `attention` does, in as few launches as the plan can.
void rope_attention(const TensorView& q, const NewTokens& tokens, const TensorView& k_cache,
                    const TensorView& v_cache, const PagedBatch& batch, const AttentionOutput& out,
                    const TensorView& workspace, const AttentionOptions& options, Stream stream = nullptr);

/// Absorbed latent attention. `q`: [tokens, heads, latent + rope]. `cache`: [pages, page_size, latent + rope]
/// in q's dtype or e4m3; or uint8 [pages, page_size, 528 + 2 * rope], where a row is 512 e4m3 codes, an fp32
/// scale for each 128 of them, and the rope values in bf16; or DeepSeek-V4's uint8 [pages, page_size, 584],
/// for a latent of 512 and no rope, whose pages docs/reference/formats.md lays out.
void mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch, const AttentionOutput& out,
         const TensorView& workspace, const MlaOptions& options, Stream stream = nullptr);

/// `mla` over chosen keys. `indices`: int32 [tokens, top_k] of page * page_size + offset. One outside the
/// cache is skipped, and a repeated one counts each time.
void sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                const AttentionOutput& out, const TensorView& workspace, const MlaOptions& options,
                Stream stream = nullptr);

/// These read shapes, dtypes and devices, never data.
Plan explain_attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                       const PagedBatch& batch, const AttentionOptions& options);
Plan explain_rope_attention(const TensorView& q, const NewTokens& tokens, const TensorView& k_cache,
                            const TensorView& v_cache, const PagedBatch& batch,
                            const AttentionOptions& options);
Plan explain_mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch,
                 const MlaOptions& options);
Plan explain_sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                        const MlaOptions& options);

/// Merges the results of attention over two disjoint sets of keys. Both need their `lse`; `out` may be
/// either. The values of a part whose `lse` is minus infinity are ignored.
void merge_attention(const AttentionOutput& first, const AttentionOutput& second, const AttentionOutput& out,
                     Stream stream = nullptr);

}  // namespace turnout
