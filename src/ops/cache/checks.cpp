#include "ops/cache/checks.h"

#include <algorithm>

namespace turnout {
namespace {

CacheShape shape_of(const char* function, const char* name, const TensorView& cache) {
  const int64_t pages = cache.shape[0];
  const int64_t page_size = cache.shape[1];
  if (page_size < 1 || page_size > max_positions || pages > max_cache_slots / page_size) {
    fail(function, name, " has ", pages, " pages of ", page_size, "; expected a page size of 1 to ",
         max_positions, ", and at most ", max_cache_slots, " slots in all.");
  }
  const CacheFormat format = cache.dtype == DType::e4m3       ? CacheFormat::e4m3
                             : cache.dtype == DType::e4m3fnuz ? CacheFormat::e4m3fnuz
                             : cache.dtype == DType::uint8    ? CacheFormat::e4m3_groups
                                                              : CacheFormat::plain;
  return {format, static_cast<int>(pages), static_cast<int>(page_size)};
}

PagedRows paged_rows(const Argument& cache) {
  cache.vector_rows();
  return {static_cast<uint8_t*>(cache.view().data), cache.byte_stride(0), cache.byte_stride(1),
          cache.byte_stride(cache.view().rank - 2)};
}

CacheScale scale_of(const Anchor& anchor, const char* name, const std::optional<TensorView>& scale,
                    const TensorView& cache, int64_t heads) {
  if (!scale) return {};
  if (!is_fp8(cache.dtype)) {
    fail(anchor.function, name, " was given with a cache of ", name_of(cache.dtype),
         "; expected none, since only a cache of float8_e4m3fn or float8_e4m3fnuz takes one.");
  }
  const Argument argument = anchor.argument(name, *scale);
  argument.dtype({DType::fp32});
  const auto* data = static_cast<const float*>(scale->data);
  if (scale->rank == 0 || (scale->rank == 1 && scale->shape[0] == 1)) return {data, 0};
  argument.shape({heads}, "One value will do too.");
  return {data, scale->strides[0]};
}

/// The view only sizes the pages, whose bytes are not in its order. So a page must be contiguous.
MlaCache e8m0_cache_of(const char* function, const char* name, const Argument& pages, CacheShape shape) {
  const TensorView& view = pages.view();
  pages.contiguous_rows();
  if (pages.byte_stride(1) != view.shape[2]) {
    fail(function, name, " has rows ", view.strides[1], " bytes apart; expected ", view.shape[2],
         ", since a page holds all its rows and then all their scales.");
  }
  const auto start = reinterpret_cast<uintptr_t>(view.data);
  if (shape.pages > 0 && (start | (shape.pages > 1 ? pages.byte_stride(0) : 0)) % vector_bytes != 0) {
    fail(function, name, " starts ", start % vector_bytes, " bytes past a multiple of ", vector_bytes,
         ", with pages ", view.strides[0], " bytes apart; expected each page to start at such a multiple.");
  }
  shape.format = CacheFormat::e4m3_e8m0;
  return {shape, {static_cast<uint8_t*>(view.data), pages.byte_stride(0), E8m0Row::bytes, 0}, {}};
}

}  // namespace

void check_dim(const char* function, const char* name, int64_t dim, CacheFormat format, int max_dim) {
  const int multiple = format == CacheFormat::plain ? vector_bytes / 2 : vector_bytes;
  if (dim < multiple || dim > max_dim || dim % multiple != 0) {
    fail(function, name, " is ", dim, "; expected a multiple of ", multiple, " from ", multiple, " to ",
         max_dim, format == CacheFormat::plain ? "." : " for an FP8 cache.");
  }
}

KvCache kv_cache_of(const Anchor& anchor, int64_t key_dim, const TensorView& k_cache,
                    const TensorView& v_cache, const std::optional<TensorView>& k_scale,
                    const std::optional<TensorView>& v_scale) {
  const char* function = anchor.function;
  const Argument keys = anchor.argument("k_cache", k_cache)
                            .dtype({anchor.view.dtype, DType::e4m3, DType::e4m3fnuz})
                            .shape({"pages", "page_size", "kv_heads", key_dim});
  const int64_t heads = k_cache.shape[2];
  const Argument values = anchor.argument("v_cache", v_cache)
                              .dtype({k_cache.dtype})
                              .shape({k_cache.shape[0], k_cache.shape[1], heads, "value_dim"});
  const CacheShape shape = shape_of(function, "k_cache", k_cache);
  check_range(function, "kv_heads, the third size of k_cache,", heads, 1, max_heads);
  check_dim(function, "key_dim, the last size of k_cache,", key_dim, shape.format, max_key_dim);
  check_dim(function, "value_dim, the last size of v_cache,", v_cache.shape[3], shape.format, max_value_dim);
  return {shape,
          static_cast<int>(heads),
          static_cast<int>(key_dim),
          static_cast<int>(v_cache.shape[3]),
          paged_rows(keys),
          paged_rows(values),
          scale_of(anchor, "k_scale", k_scale, k_cache, heads),
          scale_of(anchor, "v_scale", v_scale, v_cache, heads)};
}

MlaCache mla_cache_of(const Anchor& anchor, int64_t latent, int64_t width, const char* width_name,
                      const TensorView& cache, const std::optional<TensorView>& cache_scale,
                      const char* name) {
  const char* function = anchor.function;
  const Argument rows = anchor.argument(name, cache)
                            .dtype({anchor.view.dtype, DType::e4m3, DType::e4m3fnuz, DType::uint8})
                            .shape({"pages", "page_size", "latent + rope"});
  const CacheShape shape = shape_of(function, name, cache);
  const CacheScale scale = scale_of(anchor, "cache_scale", cache_scale, cache, 1);
  if (cache.dtype == DType::uint8 && cache.shape[2] == E8m0Row::bytes + E8m0Row::scale_bytes) {
    if (latent != E8m0Row::dim || width != latent) {
      fail(function, "latent is ", latent, " and ", width_name, " is ", width, "; expected both to be ",
           E8m0Row::dim, " for a cache with rows of ", cache.shape[2], " uint8.");
    }
    return e8m0_cache_of(function, name, rows, shape);
  }
  check_dim(function, "latent", latent, shape.format, max_value_dim);
  check_dim(function, width_name, width, shape.format, max_key_dim);
  if (width < latent) fail(function, width_name, " is ", width, "; expected at least latent, ", latent, '.');
  int64_t row_size = width;
  if (shape.format == CacheFormat::e4m3_groups) {
    if (latent != GroupedRow::latent) {
      fail(function, "latent is ", latent, "; expected ", GroupedRow::latent, " for a cache of uint8.");
    }
    row_size = GroupedRow::rope_offset + (width - latent) * size_of(DType::bf16);
    if (cache.shape[2] == width) {
      fail(function, "cache has rows of ", width, " uint8; expected ", row_size,
           ", with four scales. View a cache that has one scale as float8_e4m3fn.");
    }
  }
  rows.shape({"pages", "page_size", row_size});
  return {shape, paged_rows(rows), scale};
}

KeyCache key_cache_of(const Anchor& anchor, int64_t dim, const IndexCache& cache) {
  const char* function = anchor.function;
  const Argument keys = anchor.argument("cache", cache.keys);
  if (is_fp8(anchor.view.dtype)) {
    keys.dtype({anchor.view.dtype});
  } else {
    keys.dtype({anchor.view.dtype, DType::e4m3, DType::e4m3fnuz});
  }
  keys.shape({"pages", "page_size", dim});
  if (dim < vector_bytes || dim > max_index_dim || dim % vector_bytes != 0) {
    fail(function, "dim, the last size of ", anchor.name, ", is ", dim,
         "; expected a multiple of 16 from 16 to ", max_index_dim, '.');
  }
  KeyCache checked{shape_of(function, "cache", cache.keys), paged_rows(keys), {}};
  if (checked.format == CacheFormat::plain) {
    if (!cache.scales) return checked;
    fail(function, "scales were given with a cache of ", name_of(cache.keys.dtype),
         "; expected none, since only an FP8 cache has them.");
  }
  if (!cache.scales) {
    fail(function, "scales are missing; expected float32 [", checked.pages, ", ", checked.page_size,
         "] for a cache of ", name_of(cache.keys.dtype), '.');
  }
  const Argument scales =
      anchor.argument("scales", *cache.scales).dtype({DType::fp32}).shape({checked.pages, checked.page_size});
  constexpr int bytes = size_of(DType::fp32);
  checked.scales = {static_cast<float*>(cache.scales->data), scales.byte_stride(0) / bytes,
                    scales.byte_stride(1) / bytes};
  return checked;
}

BatchShape batch_of(const Anchor& anchor, const PagedBatch& batch, int page_size) {
  const auto array = [&](const char* name, const TensorView& view, std::initializer_list<Extent> shape) {
    anchor.argument(name, view).dtype({DType::int32}).shape(shape).contiguous_rows();
    return static_cast<const int32_t*>(view.data);
  };
  const TensorView& table = batch.block_table;
  Requests requests;
  if (batch.page_starts) {
    requests.block_table = array("block_table", table, {"pages"});
    requests.page_starts = array("page_starts", *batch.page_starts, {"requests"});
    check_range(anchor.function, "the length of block_table", table.shape[0], 0, max_cache_slots);
    requests.listed_pages = static_cast<int>(table.shape[0]);
    requests.page_size = page_size;
  } else {
    requests.block_table = array("block_table", table, {"requests", "pages"});
    requests.table_stride = table.strides[0];
  }
  const int64_t count = (batch.page_starts ? *batch.page_starts : table).shape[0];
  check_range(anchor.function, "the number of requests", count, 0, max_requests);
  requests.query_starts = array("query_starts", batch.query_starts, {count + 1});
  requests.kv_lens = array("kv_lens", batch.kv_lens, {count});
  const int64_t pages = std::min<int64_t>(table.shape[table.rank - 1], max_positions);
  return {requests, static_cast<int>(count),
          static_cast<int>(std::min<int64_t>(pages * page_size, max_positions))};
}

void check_query_rows(const Anchor& queries) {
  const int64_t tokens = queries.view.shape[0];
  const int64_t heads = queries.view.shape[1];
  if (heads < 1 || heads > max_heads || tokens > max_query_rows / heads) {
    fail(queries.function, queries.name, " has ", tokens, " tokens of ", heads, " heads; expected 1 to ",
         max_heads, " heads, and at most ", max_query_rows, " tokens x heads.");
  }
}

HeadRows head_rows(const Argument& argument) {
  argument.vector_rows();
  return {static_cast<uint8_t*>(argument.view().data), argument.byte_stride(0),
          argument.byte_stride(argument.view().rank - 2)};
}

}  // namespace turnout
