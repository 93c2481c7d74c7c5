// What the Python binding and the tests call, beyond the public API.
#pragma once

#include "turnout/cache.h"

namespace turnout {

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
