// The host side of the serial kernel: the weights that it takes, and how it divides a GEMM among blocks.
#pragma once

#include "gpu/moe/sm90/prefill/plan.h"

namespace turnout::gpu::sm90::serial {

inline constexpr int max_warps = 12;
inline constexpr int max_stages = 16;
/// A consumer warp's row tile is two halves of eight rows: gate rows and their up rows, or even and odd rows.
inline constexpr int half_rows = 8;
inline constexpr int tile_rows = 2 * half_rows;
inline constexpr TileShape tile_shape{8, 8};
/// A work tile's scales are copied whole, so a row may have no more.
inline constexpr int max_scale_bytes = 256;

/// Whether prefill only decodes and multiplies such weights, which `mma` can repeat to the bit.
constexpr bool takes(Format format, DType dtype) {
  return format == Format::dense || format == Format::nvfp4 ||
         (format == Format::mxfp4 && dtype == DType::bf16);
}

/// Of one row. Eight rows' are then whole vectors, which follow each other.
inline bool can_copy_scales(const WeightData& weight) {
  if (!traits_of(weight.format).has_scales) return true;
  const int bytes = weight.columns / weight.block_columns;
  return weight.scales.row_stride == bytes && bytes % 2 == 0 && bytes <= max_scale_bytes;
}

/// The bytes of one slot's inputs in a stage, staggered so that `ldmatrix` meets no bank conflict.
TURNOUT_HOST_DEVICE constexpr int input_pitch(int weight_bits) {
  return 2 * prefill::stage_columns(weight_bits) + 16;
}

/// One GEMM's launch. Its shared memory holds the barriers, then the stages' weights, their inputs, and the
/// scales.
struct Grid {
  static constexpr int barrier_bytes = 1024;

  int blocks;
  /// A work tile is one slot tile by a row tile for each of these consumer warps.
  int warps;
  int stages;
  int scale_buffers;
  /// Of one stage, and of one buffer.
  int weight_bytes;
  int input_bytes;
  int scale_bytes;
  int shared_bytes;

  static Grid of(const MoeProblem& problem, const DeviceFacts& device, bool is_down);

  [[nodiscard]] TURNOUT_HOST_DEVICE int inputs_offset() const {
    return barrier_bytes + stages * weight_bytes;
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE int scales_offset() const {
    return inputs_offset() + stages * input_bytes;
  }
};

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::serial
