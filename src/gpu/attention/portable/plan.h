// The sizes of the portable attention kernel.
#pragma once

#include <algorithm>
#include <array>

#include "gpu/attention/params.h"
#include "gpu/runtime/tile_layout.h"

namespace turnout::gpu::portable {

/// Each 16 query rows belong to `slices` waves, each with a slice of the keys' and values' columns.
struct FlashShape {
  int key_columns;
  int value_columns;
  int waves;
  int slices;
  /// The keys of one tile.
  int keys;
  /// MLA: the values are the first columns of the keys.
  bool is_mla;
  /// The blocks that a multiprocessor has registers for.
  int resident;

  [[nodiscard]] constexpr AttentionTile tile() const { return {waves / slices * tile_side, keys, 64, 128}; }

  [[nodiscard]] constexpr int shared_bytes() const {
    const int row_values = key_columns + row_padding + (is_mla ? 0 : value_columns + row_padding);
    const int exchanged_scores = slices > 1 ? waves * tile_side * keys : 0;
    return keys * (row_values * 2 + 2 * 8 + (is_mla ? 4 * 4 : 0)) + exchanged_scores * 4 + 512;
  }

  /// For each of a wave's rows: its slice of the output, and four lanes' log-sum-exp and first key.
  [[nodiscard]] constexpr int segment_floats() const {
    return waves * tile_side * (value_columns / slices + 8);
  }

  /// Puts eight rows' vectors in different banks.
  static constexpr int row_padding = 8;
};

/// Smallest first. A smaller head is padded with zeros.
inline constexpr std::array<FlashShape, 5> flash_shapes{{{64, 64, 4, 1, 64, false, 3},
                                                         {128, 128, 4, 1, 32, false, 2},
                                                         {256, 256, 8, 2, 32, false, 1},
                                                         {max_key_dim, max_value_dim, 8, 4, 16, false, 1},
                                                         {max_key_dim, max_value_dim, 8, 4, 32, true, 1}}};

inline int flash_shape_index(const AttentionProblem& problem) {
  const auto fits = [&](const FlashShape& shape) {
    return shape.is_mla == (problem.kind != AttentionKind::paged) && problem.key_dim <= shape.key_columns &&
           problem.value_dim <= shape.value_columns;
  };
  return static_cast<int>(std::ranges::find_if(flash_shapes, fits) - flash_shapes.begin());
}

inline FlashShape flash_shape(const AttentionProblem& problem) {
  return flash_shapes[flash_shape_index(problem)];
}

inline int flash_blocks(const AttentionProblem& problem, const DeviceFacts& device) {
  const FlashShape shape = flash_shape(problem);
  return device.multiprocessors * std::clamp(device.shared_bytes / shape.shared_bytes(), 1, shape.resident);
}

void run_attention(const AttentionCall& call);

}  // namespace turnout::gpu::portable
