// The results of cut tiles, and the last step of a kernel that works by `Shares`.
#pragma once

#include "gpu/attention/shares.h"

namespace turnout::gpu {

/// Each is a tile's rows, normalised and in q's dtype, with their base-2 log-sum-exps. Every block writes its
/// `Cut`.
struct Partials {
  uint16_t* values = nullptr;
  float* lses = nullptr;
  Cut* cuts = nullptr;
  /// Of each partial.
  int rows = 0;
  int value_dim = 0;
  /// Each 32 values of a row lie as a matrix tile's threads hold them: pair i of their j-th eight is pair j
  /// of their i-th.
  bool transposed = false;

  static void lay_out(const AttentionProblem& problem, AttentionTile tile, int blocks,
                      WorkspaceLayout& layout) {
    const int64_t all_rows = int64_t{2} * blocks * rows_of(problem, tile);
    layout.add<uint16_t>(Region::partial_outputs, all_rows * problem.value_dim);
    layout.add<float>(Region::partial_lses, all_rows);
    layout.add<Cut>(Region::partial_owners, blocks);
  }

  static Partials of(const AttentionCall& call, AttentionTile tile) {
    return {call.region<uint16_t>(Region::partial_outputs), call.region<float>(Region::partial_lses),
            call.region<Cut>(Region::partial_owners), rows_of(call.problem, tile), call.problem.value_dim};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE float& lse(int partial, int row) const {
    return lses[partial * rows + row];
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* row(int partial, int index) const {
    return values + int64_t{partial * rows + index} * value_dim;
  }

 private:
  static int rows_of(const AttentionProblem& problem, AttentionTile tile) {
    return std::min(tile.rows, problem.tokens * problem.group());
  }
};

/// Merges the cut tiles into `call.out`, and gives the tokens of no request their empty result. It may start
/// early, so the kernel before it must be the call's first, and fence its cuts before it lets the next start.
void launch_merge_partials(const AttentionCall& call, const Shares& shares, bool transposed = false);

}  // namespace turnout::gpu
