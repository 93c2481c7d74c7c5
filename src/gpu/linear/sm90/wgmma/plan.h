// The host side of `linear`'s wgmma kernel: its tile, and how many blocks split K.
#pragma once

#include <algorithm>

#include "base/calls/linear.h"

namespace turnout::gpu::sm90::linear_wgmma {

inline constexpr int warp_rows = 16;
inline constexpr int warpgroup_rows = 64;
inline constexpr int max_box_rows = 256;
inline constexpr int max_stages = 12;
inline constexpr int max_splits = 8;
/// The partial sums of 16 rows by 8 tokens, with a gap against bank conflicts.
inline constexpr int piece_bytes = 512 + 64;
/// A box of x is one swizzled row of this many bytes for each token.
inline constexpr int x_box_bytes = 128;

/// The columns of one stage.
TURNOUT_HOST_DEVICE constexpr int step_columns(int bits) { return bits == 16 ? 64 : 128; }

/// As many as registers allow. `width` is the wgmma's N.
constexpr int max_warpgroups(int bits, int width) {
  if (bits == 16 || width == 64) return 3;
  return width == 16 ? 5 : 4;
}

inline bool is_transposed(const WeightData& weight) { return weight.column_stride != 1; }

/// A block takes `rows` rows of one matrix by `tokens` tokens, over `steps` steps of K. A cluster of `splits`
/// blocks covers K.
struct Tiling {
  int rows;
  int row_groups;
  int warpgroups;
  /// A multiple of 8. The wgmma's other columns read whatever follows x, and nothing uses their sums.
  int tokens;
  int width;
  int token_groups;
  int splits;
  int steps;
  int64_t blocks;
  /// Of a stage, which holds x and then the weights.
  int x_bytes;
  int weight_bytes;

  /// Each block gets all the splits' sums for its share of the pieces.
  [[nodiscard]] int partials_bytes() const {
    return round_up(ceil_div(rows, warp_rows) * tokens / 8, splits) * piece_bytes;
  }

  static Tiling of(const LinearProblem& problem, const DeviceFacts& device) {
    // Only the splits decide the order of a sum, so under `batch_invariant` they must not follow the batch.
    LinearProblem typical = problem;
    if (problem.batch_invariant) typical.tokens = 16;
    // A part of the card may have too few neighbouring SMs for a larger cluster.
    const int most = device.multiprocessors >= 64 ? max_splits : 2;
    Tiling best = with_splits(typical, device, 1);
    for (int splits = 2; splits <= most; splits *= 2) {
      const Tiling tiling = with_splits(typical, device, splits);
      if (tiling.microseconds(problem, device) < best.microseconds(problem, device)) best = tiling;
    }
    return with_splits(problem, device, best.splits);
  }

 private:
  /// Clusters of more than two leave some SMs over.
  static int usable_sms(const DeviceFacts& device, int splits) {
    return splits <= 2 ? device.multiprocessors : device.multiprocessors * 10 / 11;
  }

  static Tiling with_splits(const LinearProblem& problem, const DeviceFacts& device, int splits) {
    const WeightData& weight = *problem.weight;
    const int bits = traits_of(weight.format).bits;
    Tiling tiling{};
    tiling.splits = splits;
    tiling.steps = ceil_div(ceil_div(weight.columns, step_columns(bits)), splits);
    tiling.token_groups = std::max(ceil_div(problem.tokens, 64), 1);
    tiling.tokens = round_up(ceil_div(problem.tokens, tiling.token_groups), 8);
    tiling.width = tiling.tokens <= 16 && bits < 16 ? 16 : (tiling.tokens <= 32 ? 32 : 64);
    const int64_t copies = int64_t{std::max(weight.experts, 1)} * tiling.token_groups * splits;
    const int sms = usable_sms(device, splits);
    const int max_rows = max_warpgroups(bits, tiling.width) * warpgroup_rows;
    const int64_t rounds = ceil_div(copies * ceil_div(weight.rows, max_rows), sms);
    const auto groups = static_cast<int>(std::max<int64_t>(rounds * sms / copies, 1));
    const int rows = std::max(ceil_div(weight.rows, groups), 1);
    // A box is a multiple of 8 rows, and the largest tiles come as two.
    tiling.rows = round_up(rows, is_transposed(weight) ? warpgroup_rows : (rows > max_box_rows ? 16 : 8));
    tiling.warpgroups = ceil_div(tiling.rows, warpgroup_rows);
    tiling.row_groups = ceil_div(weight.rows, tiling.rows);
    tiling.blocks = copies * tiling.row_groups;
    tiling.x_bytes = tiling.tokens * 2 * step_columns(bits);
    tiling.weight_bytes = tiling.rows * step_columns(bits) * bits / 8;
    return tiling;
  }

  /// Splitting K saves reads of x and fills warpgroups, but the partial sums must travel. On an H200, this
  /// picks within 3% of the best split for each of 52 cases.
  [[nodiscard]] double microseconds(const LinearProblem& problem, const DeviceFacts& device) const {
    constexpr double load_bytes_per_microsecond = 70'000;
    constexpr double sum_bytes_per_microsecond = 20'000;
    const double load = (x_bytes + weight_bytes) / load_bytes_per_microsecond;
    const double decode = 0.1 + (0.12 + 0.002 * width) * warpgroups;
    const double step = traits_of(problem.weight->format).has_scales ? std::max(load, decode) : 0.05 + load;
    const double sum = (splits - 1.0) / splits * partials_bytes() / sum_bytes_per_microsecond + 0.03 * splits;
    return static_cast<double>(ceil_div(blocks, usable_sms(device, splits))) * (1 + steps * step + sum);
  }
};

void run(const LinearCall& call);

}  // namespace turnout::gpu::sm90::linear_wgmma
