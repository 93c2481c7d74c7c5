// The host side of the prefill kernel: its tile, and the index arithmetic that the tests check without a GPU.
#pragma once

#include "gpu/moe/sm90/inputs.h"
#include "gpu/moe/sort/plan.h"

namespace turnout::gpu::sm90::prefill {

/// A tile is two halves of 128 weight rows: 128 gates and their ups, or 256 rows in a run.
inline constexpr int half_rows = 128;
inline constexpr int tile_rows = 2 * half_rows;
/// 144 slots, not 128, so that an expert with about 256 takes two tiles rather than three.
inline constexpr int max_width = 144;
inline constexpr int width_step = 16;

/// Scales that multiply the sums need a second set of those, and NVFP4's take more of a stage. Either leaves
/// room for fewer slots.
TURNOUT_HOST_DEVICE constexpr int width_of(bool promoted, bool nvfp4) {
  if (promoted) return 96;
  return nvfp4 ? 128 : max_width;
}

inline TileShape tile_shape(const MoeProblem& problem) {
  const Format format = problem.experts->down.format;
  const bool promoted = format == Format::fp8 || format == Format::int4 || problem.experts->fp8_inputs() ||
                        (format == Format::mxfp4 && problem.dtype == DType::fp16);
  return {width_of(promoted, format == Format::nvfp4), width_step};
}

// Any row of a tile can feed any row of a wgmma. Rows are dealt so that a thread's results are neighbours in
// memory, and are stored with no trip through shared memory; and so that the eight rows of one ldmatrix
// differ modulo 8, and meet no bank conflict. The second need leaves a thread's results in a twisted order.

/// Of gate_up: the channel, within a half, of result `index` (0 or 1) of quad `quad` of consumer warp `warp`.
TURNOUT_HOST_DEVICE constexpr int gate_up_channel(int warp, int quad, int index, InputOrder order) {
  const int twisted = index ^ quad / 4;
  return 16 * warp + (order == InputOrder::nibbles_to_16_bits ? quad / 4 * 8 + twisted * 4 + quad % 4
                                                              : 2 * quad + twisted);
}

/// Of down: the row, within a tile, of result `index` (0 to 3).
TURNOUT_HOST_DEVICE constexpr int down_row(int warp, int quad, int index) {
  return 32 * warp + 4 * quad + (index ^ quad / 2);
}

/// The order of a row tile's stages. Rows that are no multiple of 256 bytes share a piece of L2 with the next
/// row's start, which a walk from start to end would read from memory twice. So it may start at both ends.
class StageOrder {
 public:
  TURNOUT_HOST_DEVICE StageOrder(int stages, bool from_both_ends) : high_(stages), both_(from_both_ends) {}

  /// From both ends, it takes two stages at each in turn, and the last stage comes first.
  TURNOUT_HOST_DEVICE int next() { return both_ && (taken_++ & 2) == 0 ? --high_ : low_++; }

 private:
  int low_ = 0;
  int high_;
  int taken_ = 0;
  bool both_;
};

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::prefill
