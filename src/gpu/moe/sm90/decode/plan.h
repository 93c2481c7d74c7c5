// The host side of the decode kernel: its sizes, and how it splits a product among warps.
#pragma once

#include "gpu/moe/sort/plan.h"
#include "gpu/runtime/aligned_count.h"

namespace turnout::gpu::sm90::decode {

inline constexpr int warps = 12;
/// A warp multiplies `tile_rows` rows, `slice_bytes` of each at a time, by a tile of slots.
inline constexpr int tile_rows = 16;
inline constexpr int slice_bytes = 128;
inline constexpr TileShape tile_shape{8, 8};

/// `splits` warps share the columns of one tile of rows, in `rounds` slices each. With short rows, a block
/// works on `side_by_side` tiles of rows at once.
struct Split {
  int splits;
  int rounds;
  int side_by_side;

  static Split of(const WeightData& weight) {
    const int slices = ceil_div(weight.row_bytes(), slice_bytes);
    const int rounds = ceil_div(slices, warps);
    const int splits = ceil_div(slices, rounds);
    int side_by_side = warps / splits;
    while (weight.rows / tile_rows % side_by_side != 0) --side_by_side;
    return {splits, rounds, side_by_side};
  }
};

/// An expert with several tiles of slots takes this many groups through all of them before the next, so that
/// L2 serves all but the first. Each turn loads inputs anew, and too long a one outlasts L2.
inline int shared_groups(const WeightData& weight) {
  constexpr int64_t shared_bytes = int64_t{512} * 1024;
  return static_cast<int>(
      ceil_div(shared_bytes, weight.row_bytes() * tile_rows * Split::of(weight).side_by_side));
}

/// In 16-bit elements. FP8 inputs are rounded from an fp32 intermediate.
inline int64_t intermediate_stride(const ExpertsData& experts) {
  return int64_t{experts.intermediate} * (experts.fp8_inputs() ? 2 : 1);
}

/// The sort sets every bit of `Region::intermediate`: first a word for each block, then the values.
inline int64_t block_words_bytes(const DeviceFacts& device) {
  return round_up(4 * device.multiprocessors, 256);
}

inline int64_t intermediate_bytes(const MoeProblem& problem, const DeviceFacts& device) {
  return block_words_bytes(device) + 2 * intermediate_stride(*problem.experts) * problem.slots();
}

/// A block that changes expert waits for new inputs, so a lone token's experts get whole blocks.
inline int block_count(const MoeProblem& problem, const DeviceFacts& device) {
  return problem.tokens == 1 ? aligned_count(problem.top_k, device.multiprocessors) : device.multiprocessors;
}

/// The kernel then sums the slots too. The sort must blank their outputs, which follow the intermediate, and
/// more would take it longer than a launch does.
inline bool combines_itself(const MoeProblem& problem) {
  return int64_t{2} * problem.slots() * problem.experts->hidden <= 1 << 20;
}

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::decode
