// What every attention kernel is launched with: its workspace, and how it finds keys and output rows.
#pragma once

#include "gpu/attention/merge/partials.h"

namespace turnout::gpu {

/// The workspace of `blocks` blocks, each with two partial results of `rows` rows and room to merge segments.
inline void lay_out_attention(const AttentionProblem& problem, int blocks, int rows, int segment_floats,
                              WorkspaceLayout& layout) {
  const int64_t all_rows = int64_t{2} * blocks * rows;
  layout.add<uint16_t>(Region::partial_outputs, all_rows * problem.value_dim);
  layout.add<float>(Region::partial_lses, all_rows);
  layout.add<MergeTask>(Region::merge_tasks, blocks);
  if (may_have_segments(problem)) layout.add<float>(Region::accumulators, int64_t{blocks} * segment_floats);
}

/// Where a key lies in the cache. `page` is negative if it is to be skipped.
struct alignas(8) KeyLocation {
  int page;
  int offset;
};

/// Which entry of a block table's row, or of a token's sparse indices, locates the key at `position`.
TURNOUT_HOST_DEVICE constexpr int key_entry(const AttentionProblem& problem, int position) {
  return problem.kind == AttentionKind::sparse_mla ? position : position / problem.page_size;
}

TURNOUT_HOST_DEVICE constexpr KeyLocation locate_key(const AttentionProblem& problem, int position,
                                                     int entry) {
  if (entry < 0) return {-1, 0};
  const bool sparse = problem.kind == AttentionKind::sparse_mla;
  const int page = sparse ? entry / problem.page_size : entry;
  return {page < problem.pages ? page : -1, (sparse ? entry : position) % problem.page_size};
}

/// What a producer needs to find queries and keys. The indexer uses it too.
struct LoadParams {
  StreamKSchedule schedule;
  int pages;
  FastDivmod page_size;
  HeadRows q;
};

struct AttentionParams : LoadParams {
  HeadRows q_rope;
  AttentionProblem problem;
  PagedRows keys;
  PagedRows values;
  CacheScale key_scale;
  CacheScale value_scale;
  float scale;
  Array2d sinks;
  AttentionRows out;
  Partials partials;
  float* segment_acc;

  static AttentionParams of(const AttentionCall& call, const StreamKSchedule& schedule) {
    return {{schedule, call.problem.pages, FastDivmod(call.problem.page_size), call.q},
            call.q_rope,
            call.problem,
            call.keys,
            call.values,
            call.key_scale,
            call.value_scale,
            call.scale,
            call.sinks,
            call.out,
            Partials::of(call, schedule.tile),
            call.region<float>(Region::accumulators)};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE const uint8_t* query_at(int token, int head, int column) const {
    const int in_rope = column - problem.rope_start();
    return in_rope < 0 ? q.row(token, head) + 2 * column : q_rope.row(token, head) + 2 * in_rope;
  }

  /// Where a split's row goes: to the output if the split has all the tile's keys, else to a partial result.
  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* output_row(const Split& split, int row) const {
    if (split.partial >= 0) return partials.row(split.partial, row, split.rows.kv_head);
    const QueryRow at(schedule, split.rows, row);
    return reinterpret_cast<uint16_t*>(out.values.row(split.rows.first_token + at.query, at.head));
  }

  /// `lse` is in base 2.
  TURNOUT_HOST_DEVICE void store_lse(const Split& split, int row, float lse) const {
    if (split.partial >= 0) {
      partials.lse(split.partial, row, split.rows.kv_head) = lse;
    } else if (out.lse != nullptr) {
      const QueryRow at(schedule, split.rows, row);
      out.lse_of(split.rows.first_token + at.query, at.head) = lse * ln_2;
    }
  }
};

}  // namespace turnout::gpu
