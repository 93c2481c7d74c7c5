// Scales that come in any block size and float type.
#pragma once

#include "gpu/common/decoder.cuh"

namespace turnout::gpu {

/// Divides by multiplying. Exact for a dividend and a divisor of up to 2^19.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint64_t divisor) : inverse_(ceil_div(uint64_t{1} << 40, divisor)) {}

  [[nodiscard]] __device__ uint32_t divide(uint32_t value) const { return value * inverse_ >> 40; }

 private:
  uint64_t inverse_;
};

/// Finds a weight's scales. Thread t of a quad reads that of block t of a span.
struct BlockScales {
  ByteRows scales;
  Divisor block_rows;
  Divisor block_width;
  int last_column;
  int scale_bytes;
  /// One scale covers a whole span of a row.
  bool span_wide;

  static BlockScales of(const WeightData& weight) {
    return {weight.scales,
            Divisor(weight.block_rows),
            Divisor(weight.block_columns),
            weight.columns - 1,
            size_of(weight.scales.dtype),
            weight.block_columns % span_columns == 0 || weight.block_columns >= weight.columns};
  }

  [[nodiscard]] __device__ const uint8_t* row(int expert, int index) const {
    return scales.data + expert * scales.expert_stride +
           uint64_t{block_rows.divide(index)} * static_cast<uint32_t>(scales.row_stride);
  }

  /// From a row's first scale to that of `column`, or of the last column.
  [[nodiscard]] __device__ uint32_t offset(int column) const {
    return block_width.divide(min(column, last_column)) * scale_bytes;
  }

  [[nodiscard]] __device__ uint32_t own_offset(int span_column) const {
    return offset(span_column + lane_index() % 4 * block_columns);
  }

  /// The bits at `address`, to be read well before their value is needed.
  [[nodiscard]] __device__ uint32_t load(const uint8_t* address) const {
    if (scale_bytes == 4) return __ldg(reinterpret_cast<const uint32_t*>(address));
    return scale_bytes == 2 ? __ldg(reinterpret_cast<const uint16_t*>(address)) : __ldg(address);
  }

  [[nodiscard]] __device__ float value(uint32_t bits) const {
    return scale_bytes == 1 ? e8m0_value(bits) : float_of(bits, scales.dtype);
  }
};

}  // namespace turnout::gpu
