// The host side of `linear`'s mma kernel: its work tiles and its shared memory.
#pragma once

#include <algorithm>
#include <bit>

#include "base/calls/linear.h"

namespace turnout::gpu::sm90::linear_mma {

inline constexpr int consumer_warps = 8;
inline constexpr int row_tiles = 3;
inline constexpr int max_rows = 16 * row_tiles;
inline constexpr int tile_tokens = 8;
inline constexpr int max_stages = 8;
inline constexpr int pipeline_bytes = 100 * 1024;
/// For each of two blocks on an SM.
inline constexpr int shared_pipeline_bytes = 80 * 1024;
/// The values of x, over all tokens, that a block's threads hold while they normalise them.
inline constexpr int max_fused_values = 8192;
inline constexpr int max_fused_tokens = 4;

/// The columns of one stage.
TURNOUT_HOST_DEVICE constexpr int step_columns(int bits) { return bits == 16 ? 64 : 128; }

inline bool fuses_step(const LinearProblem& problem) {
  return !problem.batch_invariant && problem.tokens <= max_fused_tokens &&
         std::bit_ceil<unsigned>(problem.tokens) * problem.weight->columns <= max_fused_values;
}

/// A work tile is up to `rows` rows of one matrix by `tile_tokens` tokens. Blocks take them in turn.
struct Tiling {
  int rows;
  int row_groups;
  /// The first so many groups have `rows` rows, and the others one fewer.
  int full_groups;
  int token_groups;
  int64_t work_tiles;
  int blocks;
  /// Along K.
  int steps;
  /// Of each warp's pipeline.
  int stages;
  int stage_bytes;
  /// Between tokens, in a warp's partial sums.
  int partial_stride;
  /// In the shared memory that follows the stages.
  int partials_offset;
  int inputs_offset;
  int barriers_offset;

  [[nodiscard]] TURNOUT_HOST_DEVICE int first_row(int group) const {
    return group * (rows - 1) + (group < full_groups ? group : full_groups);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int rows_from(int first_row) const {
    return first_row < full_groups * rows ? rows : rows - 1;
  }

  static Tiling of(const LinearProblem& problem, const DeviceFacts& device) {
    // Fewer rows would leave many blocks to repeat the input step for little else.
    constexpr int min_rows = 8;
    const WeightData& weight = *problem.weight;
    const int bits = traits_of(weight.format).bits;
    // Eight warps cannot decode 4-bit codes as fast as memory brings them.
    const int sms = device.multiprocessors * (bits == 4 ? 2 : 1);
    Tiling tiling{};
    tiling.token_groups = ceil_div(problem.tokens, tile_tokens);
    // The rows that share an mma choose how MXFP4's scales are applied, so they must not follow the batch.
    const int64_t copies =
        int64_t{std::max(weight.experts, 1)} * (problem.batch_invariant ? 1 : tiling.token_groups);
    const int64_t rounds = ceil_div(copies * ceil_div(weight.rows, max_rows), sms);
    const auto groups = static_cast<int>(std::max<int64_t>(rounds * sms / copies, 1));
    tiling.row_groups = std::clamp(weight.rows / min_rows, 1, groups);
    tiling.rows = ceil_div(weight.rows, tiling.row_groups);
    tiling.full_groups = weight.rows - tiling.row_groups * (tiling.rows - 1);
    tiling.work_tiles = int64_t{weight.experts} * tiling.row_groups * tiling.token_groups;
    tiling.blocks = static_cast<int>(std::clamp<int64_t>(tiling.work_tiles, 1, sms));

    tiling.steps = ceil_div(weight.columns, step_columns(bits));
    const int step_bytes = step_columns(bits) * bits / 8;
    tiling.stage_bytes = round_up(tiling.rows, 8) * step_bytes;
    const int64_t warp_steps =
        ceil_div(tiling.steps, consumer_warps) * ceil_div(tiling.work_tiles, tiling.blocks);
    tiling.stages = static_cast<int>(
        std::min<int64_t>(std::clamp((sms > device.multiprocessors ? shared_pipeline_bytes : pipeline_bytes) /
                                         consumer_warps / tiling.stage_bytes,
                                     2, max_stages),
                          warp_steps));
    tiling.partial_stride = round_up(tiling.rows, 8) + 4;
    // The last row tile may read eight rows past its stage.
    tiling.partials_offset = consumer_warps * tiling.stages * tiling.stage_bytes + 8 * step_bytes;
    tiling.inputs_offset = tiling.partials_offset +
                           consumer_warps * std::min(problem.tokens, tile_tokens) * tiling.partial_stride * 4;
    const bool fused = problem.step != InputStep::none && fuses_step(problem);
    tiling.barriers_offset = tiling.inputs_offset + (fused ? 2 * problem.tokens * weight.columns : 0);
    return tiling;
  }
};

void run(const LinearCall& call);

}  // namespace turnout::gpu::sm90::linear_mma
