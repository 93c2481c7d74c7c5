// What attention, the Python binding and the tests call, beyond the public API.
#pragma once

#include "base/calls/cache.h"
#include "base/checks.h"
#include "turnout/cache.h"

namespace turnout {

/// The write of `rope_attention`, whose queries and caches are checked. The caller says where the queries go.
CacheWrite rope_kv_write(const Anchor& queries, const NewTokens& tokens, const TensorView& k_cache,
                         const TensorView& v_cache, const AttentionOptions& options);

/// The write of `rope_write_mla`. The caller says where the queries go.
CacheWrite rope_mla_write(const Anchor& queries, const TensorView& latent, const TensorView& rope,
                          const TensorView& cache, const TensorView& slots, const Rope& rotation,
                          const RopeWriteMlaOptions& options);

/// The reference, which writes one value at a time, on the CPU. Its rules are in fp32, so every back end
/// stores the same bytes.
void reference_write_kv_cache(const TensorView& k, const TensorView& v, const TensorView& k_cache,
                              const TensorView& v_cache, const TensorView& slots,
                              const std::optional<TensorView>& k_scale = {},
                              const std::optional<TensorView>& v_scale = {});
void reference_write_mla_cache(const TensorView& latent, const TensorView& rope, const TensorView& cache,
                               const TensorView& slots, const std::optional<TensorView>& cache_scale = {});
void reference_write_index_cache(const TensorView& keys, const IndexCache& cache, const TensorView& slots,
                                 bool round_scales = false);

}  // namespace turnout
