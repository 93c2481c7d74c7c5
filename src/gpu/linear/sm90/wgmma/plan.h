// The host side of `linear`'s wgmma kernel: its tile, and how many blocks split K.
#pragma once

#include <algorithm>
#include <bit>

#include "base/calls/linear.h"

namespace turnout::gpu::sm90::linear_wgmma {

inline constexpr int warpgroup_rows = 64;
inline constexpr int max_rows = 2 * warpgroup_rows;
inline constexpr int step_columns = 64;
inline constexpr int step_bytes = 2 * step_columns;
inline constexpr int max_stages = 12;
inline constexpr int max_splits = 8;

inline bool is_transposed(const WeightData& weight) { return weight.column_stride != 1; }

/// A block takes `rows` rows of one matrix by `tokens` tokens, over `steps` steps of K. A cluster of `splits`
/// blocks covers K.
struct Tiling {
  int rows;
  int row_groups;
  int tokens;
  int token_groups;
  int splits;
  int steps;
  int64_t blocks;
  /// A block stores 2 to the power of this pairs of tokens.
  int pair_bits;

  [[nodiscard]] TURNOUT_HOST_DEVICE int warpgroups() const { return ceil_div(rows, warpgroup_rows); }
  [[nodiscard]] TURNOUT_HOST_DEVICE int stage_bytes() const { return (rows + tokens) * step_bytes; }

  /// Between pairs of tokens, in pairs of partial sums.
  [[nodiscard]] TURNOUT_HOST_DEVICE int partial_stride() const { return rows + 4; }

  static Tiling of(const LinearProblem& problem, const DeviceFacts& device) {
    // A part of the card may have too few neighbouring SMs for a larger cluster.
    const int most = problem.batch_invariant ? 1 : (device.multiprocessors >= 64 ? max_splits : 2);
    Tiling best = with_splits(problem, device, 1);
    for (int splits = 2; splits <= most; splits *= 2) {
      const Tiling tiling = with_splits(problem, device, splits);
      if (tiling.microseconds(device) < best.microseconds(device)) best = tiling;
    }
    return best;
  }

 private:
  /// Clusters of more than two leave some SMs over.
  static int usable_sms(const DeviceFacts& device, int splits) {
    return splits <= 2 ? device.multiprocessors : device.multiprocessors * 10 / 11;
  }

  static Tiling with_splits(const LinearProblem& problem, const DeviceFacts& device, int splits) {
    const WeightData& weight = *problem.weight;
    Tiling tiling{};
    tiling.splits = splits;
    tiling.steps = ceil_div(ceil_div(weight.columns, step_columns), splits);
    tiling.tokens = problem.tokens <= 32 ? 32 : 64;
    tiling.pair_bits = std::countr_zero<unsigned>(tiling.tokens / 2 / splits);
    tiling.token_groups = ceil_div(problem.tokens, tiling.tokens);
    const int64_t copies = std::max<int64_t>(int64_t{weight.experts} * tiling.token_groups * splits, 1);
    const int sms = usable_sms(device, splits);
    const int64_t rounds = ceil_div(copies * ceil_div(weight.rows, max_rows), sms);
    const auto groups = static_cast<int>(std::max<int64_t>(rounds * sms / copies, 1));
    tiling.rows =
        round_up(std::max(ceil_div(weight.rows, groups), 1), is_transposed(weight) ? warpgroup_rows : 8);
    tiling.row_groups = ceil_div(weight.rows, tiling.rows);
    tiling.blocks = copies * tiling.row_groups;
    return tiling;
  }

  /// Splitting K saves reads of x, each of which takes an SM as long as one of weights.
  [[nodiscard]] double microseconds(const DeviceFacts& device) const {
    constexpr double l2_bytes_per_microsecond = 50'000;
    constexpr double wgmma_microseconds = 0.1;
    constexpr double cluster_microseconds = 0.4;
    const double step = std::max(stage_bytes() / l2_bytes_per_microsecond, wgmma_microseconds * warpgroups());
    const auto rounds = static_cast<double>(ceil_div(blocks, usable_sms(device, splits)));
    return rounds * (steps * step + (splits > 1 ? cluster_microseconds : 0));
  }
};

void run(const LinearCall& call);

}  // namespace turnout::gpu::sm90::linear_wgmma
