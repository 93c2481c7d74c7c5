// Scales that come in any block size and float type.
#pragma once

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/float_reader.cuh"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu {

/// Finds a weight's scales. In a K tile, lane t of each four reads the scale of block t.
struct BlockScales {
  ByteRows scales;
  FloatReader reader;
  FastDivmod block_rows;
  FastDivmod block_width;
  int last_column;
  /// One scale covers a whole K tile of a row.
  bool covers_k_tile;

  static BlockScales of(const WeightData& weight) {
    return {weight.scales,
            FloatReader(weight.scales.dtype),
            FastDivmod(weight.block_rows),
            FastDivmod(weight.block_columns),
            weight.columns - 1,
            weight.block_columns % k_tile_columns == 0 || weight.block_columns >= weight.columns};
  }

  [[nodiscard]] __device__ const uint8_t* of_expert(int expert) const { return scales.row(expert, 0); }

  [[nodiscard]] __device__ const uint8_t* row(int expert, int index) const {
    return scales.row(expert, block_rows.divide(index));
  }

  /// From an expert's first scale to a row's, where that is below 4 GiB.
  [[nodiscard]] __device__ uint32_t row_offset(int row) const {
    return block_rows.divide(row) * static_cast<uint32_t>(scales.row_stride);
  }

  /// Of a row's scales and zero points, that of `column`, or of the last column if it is past that.
  [[nodiscard]] __device__ uint32_t index(int column) const {
    return block_width.divide(min(column, last_column));
  }

  [[nodiscard]] __device__ uint32_t own_index(int k_tile_column) const {
    return index(k_tile_column + lane_index() % 4 * block_columns);
  }

  /// The same in bytes of scales.
  [[nodiscard]] __device__ uint32_t offset(int column) const { return index(column) * reader.bytes(); }

  [[nodiscard]] __device__ uint32_t own_offset(int k_tile_column) const {
    return own_index(k_tile_column) * reader.bytes();
  }
};

}  // namespace turnout::gpu
