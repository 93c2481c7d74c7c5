// Which lane of a wave holds which element of a 16 x 16 tile. Operands and accumulators have the same layout.
#pragma once

#include "base/base.h"

namespace turnout::gpu {

inline constexpr int tile_side = 16;

/// A lane holds four elements, a quarter, of each of its `lane_rows` rows. With 32 lanes that is the layout
/// of two `mma.m16n8k16`; with 64, that of `v_mfma_f32_16x16x16` with its operands swapped.
template <int WaveSize>
struct TileLayout {
  static_assert(WaveSize == 32 || WaveSize == 64);
  static constexpr int lane_rows = 64 / WaveSize;
  /// From a lane to the one that holds the next quarter of the same rows.
  static constexpr int quarter_distance = WaveSize == 32 ? 1 : 16;

  static TURNOUT_HOST_DEVICE constexpr int quarter(int lane) { return lane / quarter_distance % 4; }

  static TURNOUT_HOST_DEVICE constexpr int row(int lane, int lane_row) {
    return WaveSize == 32 ? lane / 4 + 8 * lane_row : lane % 16;
  }

  /// Elements 0 and 1 are neighbours, and so are 2 and 3.
  static TURNOUT_HOST_DEVICE constexpr int column(int lane, int element) {
    return WaveSize == 32 ? 2 * quarter(lane) + element % 2 + element / 2 * 8 : 4 * quarter(lane) + element;
  }
};

}  // namespace turnout::gpu
