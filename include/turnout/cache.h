// Writes of new tokens into paged caches, converted to the cache's format on the way.
//
// `slots`: int32 or int64 [tokens] of page * page_size + offset, all different. One outside the cache is
// skipped. Inputs are bf16 or fp16. An e4m3 cache holds value / scale, saturating at 448, or at 240 in
// e4m3fnuz.
#pragma once

#include "turnout/attention.h"
#include "turnout/indexer.h"

namespace turnout {

/// `k`, `v`: [tokens, kv_heads, key_dim or value_dim]. The caches and scales are those of `attention`.
void write_kv_cache(const TensorView& k, const TensorView& v, const TensorView& k_cache,
                    const TensorView& v_cache, const TensorView& slots,
                    const std::optional<TensorView>& k_scale = {},
                    const std::optional<TensorView>& v_scale = {}, Stream stream = nullptr);

/// `latent`: [tokens, latent]. `rope`: [tokens, rope], which may have no columns. The cache and its scale are
/// those of `mla`. A uint8 row gets scales that are powers of two.
void write_mla_cache(const TensorView& latent, const TensorView& rope, const TensorView& cache,
                     const TensorView& slots, const std::optional<TensorView>& cache_scale = {},
                     Stream stream = nullptr);

struct RopeWriteMlaOptions {
  /// [latent], in its dtype: the weights of an RMSNorm of the latent.
  std::optional<TensorView> norm = std::nullopt;
  float epsilon = 1e-6F;
  std::optional<TensorView> cache_scale = std::nullopt;
};

/// `write_mla_cache` of the normalised `latent` and the rotated `rope`. It also rotates the queries' rope
/// part `q_rope`, [tokens, heads, rope], into `out`.
void rope_write_mla(const TensorView& q_rope, const TensorView& latent, const TensorView& rope,
                    const TensorView& cache, const TensorView& slots, const Rope& rotation,
                    const TensorView& out, const RopeWriteMlaOptions& options = {}, Stream stream = nullptr);

/// `keys`: [tokens, dim]. An e4m3 key's scale is max(its largest magnitude, 1e-4) / 448, or / 224 in
/// e4m3fnuz, raised to a power of two if `round_scales`.
void write_index_cache(const TensorView& keys, const IndexCache& cache, const TensorView& slots,
                       bool round_scales = false, Stream stream = nullptr);

}  // namespace turnout
