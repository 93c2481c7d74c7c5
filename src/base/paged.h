// Paged caches, and the requests that read them.
#pragma once

#include "base/base.h"
#include "turnout/tensor.h"

namespace turnout {

enum class CacheFormat : uint8_t {
  plain,        ///< the queries' dtype
  e4m3,         ///< with one scale for the cache, or for each head
  e4m3_groups,  ///< MLA only: see `GroupedRow`
  e4m3fnuz,     ///< scaled as `e4m3` is
  e4m3_e8m0,    ///< MLA only: see `E8m0Row`
};

/// Of the codes of any format but `plain`.
TURNOUT_HOST_DEVICE constexpr DType fp8_dtype_of(CacheFormat format) {
  return format == CacheFormat::e4m3fnuz ? DType::e4m3fnuz : DType::e4m3;
}

/// Whether a row is FP8 codes and nothing else.
TURNOUT_HOST_DEVICE constexpr bool is_all_fp8(CacheFormat format) {
  return format == CacheFormat::e4m3 || format == CacheFormat::e4m3fnuz;
}

/// A row of `CacheFormat::e4m3_groups`: the latent's e4m3 codes, their fp32 scales, the rope values in bf16.
struct GroupedRow {
  static constexpr int latent = 512;
  static constexpr int group = 128;
  static constexpr int scales_offset = latent;
  static constexpr int rope_offset = scales_offset + latent / group * 4;
};

/// Contiguous, 16-byte aligned rows by page, offset and head. Strides count bytes.
struct PagedRows {
  uint8_t* data = nullptr;
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE uint8_t* row(int page, int offset, int head = 0) const {
    return data + page * page_stride + offset * row_stride + head * head_stride;
  }
};

/// A row of `CacheFormat::e4m3_e8m0`, DeepSeek-V4's: 448 e4m3 codes, then 64 values in bf16. After all a
/// page's rows come their scales: for each row, an E8M0 code for each 64 e4m3 codes, and a zero.
struct E8m0Row {
  static constexpr int dim = 512;
  static constexpr int codes = 448;
  static constexpr int group = 64;
  static constexpr int groups = codes / group;
  static constexpr int bytes = codes + 2 * (dim - codes);
  static constexpr int scale_bytes = 8;

  /// The scales of `row`, which is at `offset` in its page.
  template <class Byte>
  static TURNOUT_HOST_DEVICE Byte* scales_of(Byte* row, int offset, int page_size) {
    return row + (int64_t{page_size - offset} * bytes + int64_t{offset} * scale_bytes);
  }
};

/// Contiguous, 16-byte aligned rows by token and head. Strides count bytes.
struct HeadRows {
  uint8_t* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE uint8_t* row(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

/// The scale of an e4m3 cache, in the device's memory. 1 if there is none.
struct CacheScale {
  const float* data = nullptr;
  int64_t head_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE float of(int head) const {
    return data != nullptr ? data[head * head_stride] : 1.0F;
  }
};

/// Positions, slots (pages x page_size) and query rows (tokens x heads) are counted in 32 bits.
inline constexpr int max_positions = 1 << 28;
inline constexpr int64_t max_cache_slots = (int64_t{1} << 31) - 1;
inline constexpr int64_t max_query_rows = int64_t{1} << 28;
inline constexpr int max_requests = 1 << 24;
inline constexpr int max_heads = 1024;
inline constexpr int max_key_dim = 576;
inline constexpr int max_value_dim = 512;

TURNOUT_HOST_DEVICE constexpr int clamped(int value, int low, int high) {
  return value < low ? low : (value > high ? high : value);
}

struct Request {
  int first_token = 0;
  int queries = 0;
  /// The position of the first query, which is that of the last key that it sees. Negative if it sees none.
  int first_position = 0;
};

struct PlainLoad {
  TURNOUT_HOST_DEVICE int operator()(const int32_t* from) const { return *from; }
};

/// A validated `PagedBatch`. Its values are clamped, so no content of the arrays makes a read leave the
/// tensors, provided that a request's pages are read only up to the last key that one of its queries sees.
struct Requests {
  const int32_t* block_table = nullptr;
  int64_t table_stride = 0;
  const int32_t* query_starts = nullptr;
  const int32_t* kv_lens = nullptr;
  /// Null, unless the table is one flat list, whose length is `listed_pages`.
  const int32_t* page_starts = nullptr;
  int listed_pages = 0;
  int page_size = 0;
  /// From a query's position to the next one's. 0 without the causal mask: all sit at the last key.
  int position_step = 1;
  /// Each key stands for 2 to this power tokens. Only the indexer has such keys.
  int key_shift = 0;

  /// `load(pointer)` reads an entry of the arrays.
  template <class Load = PlainLoad>
  [[nodiscard]] TURNOUT_HOST_DEVICE Request at(int index, int tokens, Load load = {}) const {
    const int first = clamped(load(query_starts + index), 0, tokens);
    const int queries = clamped(load(query_starts + index + 1), first, tokens) - first;
    int keys = clamped(load(kv_lens + index), 0, max_positions);
    if (page_starts != nullptr) {
      const int64_t listed_keys = int64_t{listed_pages - first_listed(index, load)} * page_size;
      if (listed_keys < keys >> key_shift) keys = static_cast<int>(listed_keys) << key_shift;
    }
    return {first, queries, keys - 1 - (queries - 1) * position_step};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int position_of(const Request& request, int query) const {
    return request.first_position + query * position_step;
  }

  /// The last key that a query at `position` sees.
  [[nodiscard]] TURNOUT_HOST_DEVICE int last_key(int position) const {
    return ((position + 1) >> key_shift) - 1;
  }

  template <class Load = PlainLoad>
  [[nodiscard]] TURNOUT_HOST_DEVICE const int32_t* pages_of(int index, Load load = {}) const {
    return block_table + (page_starts != nullptr ? first_listed(index, load) : index * table_stride);
  }

  template <class Load = PlainLoad>
  [[nodiscard]] TURNOUT_HOST_DEVICE int first_listed(int index, Load load = {}) const {
    return clamped(load(page_starts + index), 0, listed_pages);
  }
};

/// The positions [begin, end). Empty if `end` is not the greater.
struct KeyRange {
  int begin = 0;
  int end = 0;
};

/// The keys that a query at `position` sees, in a block table that covers `max_keys`. `window` is 0 for none.
TURNOUT_HOST_DEVICE constexpr KeyRange visible_keys(int position, int window, int max_keys) {
  const int end = clamped(position + 1, 0, max_keys);
  return {window > 0 ? clamped(position + 1 - window, 0, end) : 0, end};
}

}  // namespace turnout
