// The partial results of split tiles, and the launch that merges them.
#pragma once

#include "gpu/attention/scheduler/stream_k.h"

namespace turnout::gpu {

inline constexpr float ln_2 = 0.69314718F;
inline constexpr float log2_e = 1.44269504F;
/// Below any real score or log-sum-exp, and finite, so that differences from it are never NaN.
inline constexpr float lowest_score = -3e38F;
/// Taken off the running max, which makes a row's largest probability at least 2 to this power. fp16 then
/// holds those down to 2^-21 of it at full precision.
template <DType Type>
inline constexpr float max_offset = Type == DType::fp16 ? 7 : 0;

/// A partial result is a tile's output rows, normalised and in q's dtype, with their base-2 log-sum-exps.
/// Each block has two, and writes one `MergeTask`. Or there is one for each spread segment, which is then
/// named by its first row: `rows` is 1.
struct Partials {
  uint16_t* values = nullptr;
  float* lses = nullptr;
  MergeTask* merge_tasks = nullptr;
  /// The rows that one partial has of each KV head.
  int rows = 0;
  int value_dim = 0;
  /// A partial holds the same rows of `1 << head_bits` neighbouring KV heads, head after head in each row.
  int head_bits = 0;
  /// Each 32 values of a row are in the order of an MMA accumulator, which spares the epilogue its shuffles:
  /// pair i of vector j is stored as pair j of vector i.
  bool transposed = false;

  static int rows_of(const AttentionProblem& problem, AttentionTile tile) {
    return problem.batch_invariant ? tile.rows : std::min(tile.rows, problem.tokens * problem.group());
  }

  static Partials of(const AttentionCall& call, const StreamKSchedule& schedule) {
    return {call.region<uint16_t>(Region::partial_outputs), call.region<float>(Region::partial_lses),
            call.region<MergeTask>(Region::merge_tasks),
            schedule.batch_invariant ? 1 : rows_of(call.problem, schedule.tile), call.problem.value_dim};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE float& lse(int partial, int row, int kv_head = 0) const {
    return lses[index_of(partial, row, kv_head)];
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* row(int partial, int index, int kv_head = 0) const {
    return values + int64_t{index_of(partial, index, kv_head)} * value_dim;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int index_of(int partial, int row, int kv_head) const {
    return ((partial * rows + row) << head_bits) + (kv_head & ((1 << head_bits) - 1));
  }
};

/// Stores the `index`-th eight values of a row. `transposes` converts to or from `Partials::transposed`.
template <class Uint4>
TURNOUT_HOST_DEVICE void store_vector(void* row, int index, Uint4 pairs, bool transposes) {
  if (!transposes) {
    static_cast<Uint4*>(row)[index] = pairs;
    return;
  }
  uint32_t* to = static_cast<uint32_t*>(row) + index / 4 * 16 + index % 4;
  to[0] = pairs.x;
  to[4] = pairs.y;
  to[8] = pairs.z;
  to[12] = pairs.w;
}

/// Merges the split tiles into `call.out`, and gives tokens of no request an empty result. It launches early,
/// so the kernel before it must be the call's first, and fence its `MergeTask`s before it allows that.
void launch_merge_partials(const AttentionCall& call, const StreamKSchedule& schedule,
                           const Partials& partials);

/// What that does for a schedule that spreads its segments.
void launch_fold_segments(const AttentionCall& call, const StreamKSchedule& schedule,
                          const Partials& partials);

}  // namespace turnout::gpu
