// The results of cut tiles, and the last step of a kernel that works by `Shares`.
#pragma once

#include "gpu/attention/scheduler/stream_k.h"

namespace turnout::gpu {

inline constexpr float ln_2 = 0.69314718F;
inline constexpr float log2_e = 1.44269504F;
/// Below any real score or log-sum-exp, and finite, so that differences from it are never NaN.
inline constexpr float lowest_score = -3e38F;
/// A row's largest weight is at least 2 to this power, so that fp16 holds those down to 2^-21 of it in full.
template <DType Type>
inline constexpr float weight_lift = Type == DType::fp16 ? 7 : 0;

/// Each is a tile's rows, normalised and in q's dtype, with their base-2 log-sum-exps. Every block writes its
/// `Cut`.
struct Partials {
  uint16_t* values = nullptr;
  float* lses = nullptr;
  Cut* cuts = nullptr;
  /// Of each partial.
  int rows = 0;
  int value_dim = 0;
  /// A partial holds the same rows of `1 << span_bits` neighbouring KV heads, head after head in each row.
  int span_bits = 0;
  /// Each 32 values of a row lie as a matrix tile's threads hold them: pair i of their j-th eight is pair j
  /// of their i-th.
  bool transposed = false;

  /// The rows that one partial has of each KV head.
  static int rows_of(const AttentionProblem& problem, AttentionTile tile) {
    return std::min(tile.rows, problem.tokens * problem.group());
  }

  static void lay_out(const AttentionProblem& problem, int rows, int blocks, WorkspaceLayout& layout) {
    const int64_t all_rows = int64_t{2} * blocks * rows;
    layout.add<uint16_t>(Region::partial_outputs, all_rows * problem.value_dim);
    layout.add<float>(Region::partial_lses, all_rows);
    layout.add<Cut>(Region::partial_owners, blocks);
  }

  static Partials of(const AttentionCall& call, AttentionTile tile) {
    return {call.region<uint16_t>(Region::partial_outputs), call.region<float>(Region::partial_lses),
            call.region<Cut>(Region::partial_owners), rows_of(call.problem, tile), call.problem.value_dim};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE float& lse(int partial, int row, int kv_head = 0) const {
    return lses[index_of(partial, row, kv_head)];
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* row(int partial, int index, int kv_head = 0) const {
    return values + int64_t{index_of(partial, index, kv_head)} * value_dim;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int index_of(int partial, int row, int kv_head) const {
    return ((partial * rows + row) << span_bits) + (kv_head & ((1 << span_bits) - 1));
  }
};

/// Merges the cut tiles into `call.out`, and gives the tokens of no request their empty result. It may start
/// early, so the kernel before it must be the call's first, and fence its cuts before it lets the next start.
void launch_merge_partials(const AttentionCall& call, const Shares& shares, const Partials& partials);

}  // namespace turnout::gpu
