// The SIMD operations of attention, the indexer and cache writes. All work on small fp32 tiles.
#pragma once

#include "cpu/simd/padding.h"
#include "turnout/tensor.h"

namespace turnout::cpu {

struct RowFormat {
  /// bf16, fp16 or FP8; or uint8 for a `GroupedRow`, and e8m0 for an `E8m0Row`.
  DType dtype = DType::bf16;
  int dim = 0;
  /// For FP8.
  float scale = 1;
};

/// Rows of codes. Row i starts `offset` bytes after `starts[i]`.
struct RowList {
  const uint8_t* const* starts = nullptr;
  int count = 0;
  int64_t offset = 0;
  /// For `to_float` of `E8m0Row`s: where each one's scales are.
  const uint8_t* const* scales = nullptr;

  [[nodiscard]] const uint8_t* operator[](int row) const { return starts[row] + offset; }
  [[nodiscard]] RowList part(int first, int end) const { return {starts + first, end - first, offset}; }
};

/// What to prefetch, a little at a time, while a GEMM computes.
struct PrefetchList {
  RowList rows;
  int bytes = 0;
};

/// scores[key * width + row] = keys[key] . queries[row].
struct QkGemm {
  /// Below a vector's lanes, `width` is a power of two, and queries lie in rows of `padded_stride(dim)`.
  /// Otherwise it is whole vectors, and they are transposed: [dim, width].
  const float* queries = nullptr;
  int width = 0;
  int dim = 0;
  /// Rows of `padded_stride(dim)`, with room for `count` rounded up to 8.
  const float* keys = nullptr;
  int count = 0;
  float* scores = nullptr;
  /// If not 0, a score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
};

/// One step of an online softmax in base 2, which turns scores into probabilities in place. The other arrays
/// hold max(width, lanes) values. Where rows are fewer than lanes, row r has those at r, r + width, and so
/// on.
struct SoftmaxStep {
  float* scores = nullptr;
  int width = 0;
  int count = 0;
  float* running_max = nullptr;
  float* running_sum = nullptr;
  /// Receives what each row's accumulators must be multiplied by.
  float* rescale = nullptr;
};

/// acc[row] = rescale[row] * acc[row] + the sum over keys of probabilities[key * width + row] * values[key].
struct PvGemm {
  const float* probabilities = nullptr;
  int width = 0;
  int rows = 0;
  const float* rescale = nullptr;
  const float* values = nullptr;
  int values_stride = 0;
  int count = 0;
  int dim = 0;
  /// Rows of `padded_stride(dim)`.
  float* acc = nullptr;
};

struct TileOps {
  int lanes;
  /// Converts into rows of `padded_stride(format.dim)`. It reads no byte past a row's end.
  void (*to_float)(RowList rows, const RowFormat& format, float* tile);
  /// Stores the nearest code of each value, or for FP8 of value / `format.scale`. It reads whole vectors.
  void (*from_float)(const float* values, const RowFormat& format, uint8_t* row);
  /// The largest magnitude in whole blocks. NaN is ignored.
  float (*amax)(const float* values, int count);
  void (*qk_gemm)(const QkGemm& qk, PrefetchList ahead);
  void (*softmax)(const SoftmaxStep& softmax);
  void (*pv_gemm)(const PvGemm& pv, PrefetchList ahead);
  /// For the indexer: sums[key] = the sum over rows of weights[row] * relu(scores[key * width + row]), for
  /// `count` rounded up to 4. `rows` is whole vectors.
  void (*sum_heads)(const float* scores, int width, int count, const float* weights, int rows, float* sums);
};

}  // namespace turnout::cpu
