// The SIMD steps of attention, the indexer and cache writes. Each works on fp32 tiles in a thread's cache.
#pragma once

#include "base/base.h"
#include "turnout/tensor.h"

namespace turnout::cpu {

inline constexpr int cache_line = 64;
inline constexpr int line_floats = cache_line / sizeof(float);

/// Weights and rows are decoded this many columns at a time, and padded with zeros to whole blocks.
inline constexpr int block_columns = 32;

/// Whole blocks, and an odd number of cache lines, so that rows do not fall on the same cache sets.
constexpr int stride_of(int columns) { return round_up(columns, block_columns) + line_floats; }

/// A workspace is aligned to 16 bytes only, so each region of floats has a line to spare.
inline float* on_cache_line(float* region) {
  return region + (0 - reinterpret_cast<uintptr_t>(region) / sizeof(float)) % line_floats;
}

struct RowFormat {
  /// bf16, fp16 or e4m3; or uint8 for a `GroupedRow`.
  DType dtype = DType::bf16;
  int dim = 0;
  /// For e4m3.
  float scale = 1;
};

/// Rows of codes. Row i starts `offset` bytes after `starts[i]`.
struct RowList {
  const uint8_t* const* starts = nullptr;
  int count = 0;
  int64_t offset = 0;

  [[nodiscard]] const uint8_t* operator[](int row) const { return starts[row] + offset; }
  [[nodiscard]] RowList part(int first, int end) const { return {starts + first, end - first, offset}; }
};

/// What to prefetch, a little at a time, while a step computes.
struct Lookahead {
  RowList rows;
  int bytes = 0;
};

/// scores[key * width + row] = keys[key] . queries[row].
struct Scoring {
  /// Below a vector's lanes, `width` is a power of two, and queries lie in rows of `stride_of(dim)`.
  /// Otherwise it is whole vectors, and they are transposed: [dim, width].
  const float* queries = nullptr;
  int width = 0;
  int dim = 0;
  /// Rows of `stride_of(dim)`, with room for `count` rounded up to 8.
  const float* keys = nullptr;
  int count = 0;
  float* scores = nullptr;
  /// If not 0, a score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
};

/// One step of an online softmax in base 2, which turns scores into weights. The other arrays hold
/// max(width, lanes) values; where rows are fewer than lanes, row r has every `width`th from r on.
struct Softmax {
  float* scores = nullptr;
  int width = 0;
  int count = 0;
  float* largest = nullptr;
  float* totals = nullptr;
  /// Receives what each row's earlier sums must be multiplied by.
  float* factors = nullptr;
};

/// sums[row] = factors[row] * sums[row] + the sum over keys of weights[key * width + row] * values[key].
struct Weighing {
  const float* weights = nullptr;
  int width = 0;
  int rows = 0;
  const float* factors = nullptr;
  const float* values = nullptr;
  int values_stride = 0;
  int count = 0;
  int dim = 0;
  /// Rows of `stride_of(dim)`.
  float* sums = nullptr;
};

struct TileSteps {
  int lanes;
  /// Into rows of `stride_of(format.dim)`. It reads no byte past a row's end.
  void (*widen)(RowList rows, const RowFormat& format, float* tile);
  /// Stores the nearest code of each value, or for e4m3 of value / `format.scale`. It reads whole vectors.
  void (*narrow)(const float* values, const RowFormat& format, uint8_t* row);
  /// Of whole blocks. NaN is passed over.
  float (*largest_magnitude)(const float* values, int count);
  void (*score)(const Scoring& scoring, Lookahead ahead);
  void (*soften)(const Softmax& softmax);
  void (*weigh)(const Weighing& weighing, Lookahead ahead);
  /// sums[key] = the sum over rows of weights[row] * relu(scores[key * width + row]), for `count` rounded
  /// up to 4. `rows` is whole vectors.
  void (*sum_heads)(const float* scores, int width, int count, const float* weights, int rows, float* sums);
};

}  // namespace turnout::cpu
