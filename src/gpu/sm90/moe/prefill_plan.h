// The host side of the prefill kernel: its tile, and the index arithmetic that the tests check without a GPU.
#pragma once

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu::sm90::prefill {

/// A tile is two halves of 128 weight rows: 128 gates and their ups, or 256 rows in a run.
inline constexpr int half_rows = 128;
inline constexpr int tile_rows = 2 * half_rows;
/// 144 slots, not 128, so that an expert with about 256 takes two tiles rather than three.
inline constexpr int max_width = 144;
inline constexpr int width_step = 16;

/// Promoted scales need a second set of sums, which leaves registers for fewer slots.
inline constexpr int max_promoted_width = 112;

inline bool promotes(Format format, DType dtype) { return format == Format::mxfp4 && dtype == DType::fp16; }

inline TileShape tile_shape(const MoeProblem& problem) {
  return {promotes(problem.experts->down.format, problem.dtype) ? max_promoted_width : max_width, width_step};
}

/// Packed weights decode in their own order within each 32 columns, and wgmma reads its inputs from shared
/// memory, so the inputs are stored in that order. This is where `column` goes.
TURNOUT_HOST_DEVICE constexpr int stored_column(int column, int bits) {
  if (bits != 4) return column;
  return column / 32 * 32 + column % 4 * 8 + column % 32 / 8 * 2 + column % 8 / 4;
}

inline bool reorders_inputs(Format format) { return format != Format::dense; }

// Any row of a tile can feed any row of a wgmma. Rows are dealt so that a thread's results are neighbours in
// memory, and are stored with no trip through shared memory; and so that the eight rows of one ldmatrix
// differ modulo 8, and meet no bank conflict. The second need leaves a thread's results in a twisted order.

/// Of gate_up: the channel, within a half, of result `index` (0 or 1) of quad `quad` of consumer warp `warp`.
TURNOUT_HOST_DEVICE constexpr int gate_up_channel(int warp, int quad, int index, int bits) {
  const int twisted = index ^ quad / 4;
  return 16 * warp + (bits == 4 ? quad / 4 * 8 + twisted * 4 + quad % 4 : 2 * quad + twisted);
}

/// Of down: the row, within a tile, of result `index` (0 to 3).
TURNOUT_HOST_DEVICE constexpr int down_row(int warp, int quad, int index) {
  return 32 * warp + 4 * quad + (index ^ quad / 2);
}

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::prefill
