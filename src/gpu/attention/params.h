// What every attention kernel is launched with: its workspace, and how it finds keys and output rows.
#pragma once

#include "gpu/attention/merge/partials.h"

namespace turnout::gpu {

/// The workspace of `blocks` blocks, each with two partial results of `rows` rows and room to merge segments.
inline void lay_out_attention(const AttentionProblem& problem, int blocks, int rows, int segment_floats,
                              WorkspaceLayout& layout) {
  int64_t all_rows = int64_t{2} * blocks * rows;
  // A block that folds its own segments stores one at a time.
  if (problem.batch_invariant)
    all_rows = may_have_segments(problem)
                   ? std::max<int64_t>(max_spread_rows(problem, blocks * rows), blocks * rows)
                   : 0;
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
  KeyList lists[2];  // NOLINT(modernize-avoid-c-arrays): device code indexes it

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
            Partials::of(call, schedule),
            call.region<float>(Region::accumulators),
            {call.lists[0], call.lists[1]}};
  }

  /// For MLA: which of `lists` has the cache of the key at `position`.
  [[nodiscard]] TURNOUT_HOST_DEVICE int list_of(int position) const {
    return position >= lists[1].first_position ? 1 : 0;
  }

  /// The entry of a block table, or of a token's indices, that locates the key at `position`. `Lists` is for
  /// a kernel that takes MLA with two caches.
  template <bool Lists>
  [[nodiscard]] TURNOUT_HOST_DEVICE int entry_of(int request, int position) const {
    if (Lists && schedule.sparse) {
      const KeyList& list = lists[list_of(position)];
      return position < list.end(request) ? *list.entry(request, position) : -1;
    }
    return schedule.requests.pages_of(request)[schedule.sparse ? position : position / problem.page_size];
  }

  template <bool Lists>
  [[nodiscard]] TURNOUT_HOST_DEVICE KeyLocation locate(int position, int entry) const {
    if (entry < 0) return {-1, 0};
    const int size = Lists ? lists[list_of(position)].page_size : problem.page_size;
    const int count = Lists ? lists[list_of(position)].pages : problem.pages;
    const int page = schedule.sparse ? entry / size : entry;
    return {page < count ? page : -1, (schedule.sparse ? entry : position) % size};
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
