// The checks of what attention, the indexer and cache writes have in common: caches, scales and requests.
#pragma once

#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "base/checks.h"
#include "turnout/indexer.h"

namespace turnout {

struct CacheShape {
  CacheFormat format = CacheFormat::plain;
  int pages = 0;
  int page_size = 0;
};

/// `attention`'s caches.
struct KvCache : CacheShape {
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  PagedRows keys;
  PagedRows values;
  CacheScale key_scale;
  CacheScale value_scale;
};

struct MlaCache : CacheShape {
  PagedRows rows;
  CacheScale scale;
};

struct KeyCache : CacheShape {
  PagedRows keys;
  KeyScales scales;
};

/// Checks that rows of `dim` values are whole 16-byte vectors.
void check_dim(const char* function, const char* name, int64_t dim, CacheFormat format, int max_dim);

KvCache kv_cache_of(const Anchor& anchor, int64_t key_dim, const TensorView& k_cache,
                    const TensorView& v_cache, const std::optional<TensorView>& k_scale,
                    const std::optional<TensorView>& v_scale);

/// `width` is latent + rope, and `width_name` says where it came from.
MlaCache mla_cache_of(const Anchor& anchor, int64_t latent, int64_t width, const char* width_name,
                      const TensorView& cache, const std::optional<TensorView>& cache_scale,
                      const char* name = "cache");

KeyCache key_cache_of(const Anchor& anchor, int64_t dim, const IndexCache& cache);

struct BatchShape {
  Requests requests;
  int count = 0;
  int max_keys = 0;
};

BatchShape batch_of(const Anchor& anchor, const PagedBatch& batch, int page_size);

/// Checks the limits on the first two sizes of [tokens, heads, dim].
void check_query_rows(const Anchor& queries);

/// Checks the rows of a view of [tokens, heads, dim] or [tokens, dim].
HeadRows head_rows(const Argument& argument);

}  // namespace turnout
