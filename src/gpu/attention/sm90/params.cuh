// What Hopper's attention kernels are launched with.
#pragma once

#include "gpu/attention/sm90/plan.h"
#include "gpu/attention/sm90/producer.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90 {

/// The tensor map of a 16-bit cache, if its pages hold whole TMA boxes.
struct TmaCache {
  CUtensorMap map = {};
  bool usable = false;

  static TmaCache of(const AttentionProblem& problem, const PagedRows& rows, int dim) {
    const std::array<int64_t, 3> strides{
        rows.row_stride, problem.kv_heads > 1 ? rows.head_stride : rows.row_stride, rows.page_stride};
    if (problem.format != CacheFormat::plain || problem.kind == AttentionKind::sparse_mla ||
        problem.page_size < box_rows || problem.pages == 0 || !can_map(strides)) {
      return {};
    }
    return {swizzled_tensor_map(rows.data, {2 * dim, problem.page_size, problem.kv_heads, problem.pages},
                                strides, {line_bytes, box_rows, 1}),
            true};
  }

  /// Loads this warp's rows of `tile`, by TMA if it can and else by `cp.async`, and arrives on `full`.
  template <int Full, int First, int End, class Rows>
  __device__ __forceinline__ void load(Rows& tile, const PagedRows& rows, int dim, const LaneKey& key,
                                       int head, Mbarrier& full, uint64_t policy) const {
    if (usable && key.fits_tma()) {
      tile.template copy_tma<First, End>(map, key.page, key.offset, head, full, policy);
    } else {
      tile.template copy<Full, First, End>(key.in(rows, head), 2 * dim, policy);
      full.arrive();
    }
    full.arrive_on_cp_async();
  }
};

/// The row of a `KeyList` that a lane has looked up.
struct ListedKey {
  LaneRow row;
  /// If it is an `E8m0Row`.
  const uint8_t* scales;
};

struct HopperParams : AttentionParams {
  /// No key is read again later, so each should leave L2 first.
  bool reads_once = false;
  FastDivmod list_page_sizes[2] = {};

  static HopperParams of(const AttentionCall& call, const StreamKSchedule& schedule) {
    const AttentionProblem& problem = call.problem;
    HopperParams params{AttentionParams::of(call, schedule)};
    params.partials.transposed =
        problem.value_dim % 32 == 0 && (!problem.batch_invariant || schedule.spread_segments > 0);
    // The tokens of a sparse prefill choose from the same keys. A smaller batch is taken for a decode.
    const bool rereads_keys =
        problem.kind == AttentionKind::sparse_mla && problem.tokens > 2 * call.device.multiprocessors;
    params.reads_once = !rereads_keys && schedule.is_decode();
    for (int list = 0; list < 2; ++list)
      params.list_page_sizes[list] = FastDivmod(call.lists[list].page_size);
    return params;
  }

  /// Whether the indices have an entry for `position`. It can be loaded before the first list's length is.
  [[nodiscard]] __device__ bool has_entry(int position) const {
    return position < lists[0].top_k || list_of(position) == 1;
  }

  /// From the `entry` for `position`, negative if it has none. The token's first list ends at `first_end`.
  [[nodiscard]] __device__ ListedKey listed_key(int position, int entry, int first_end) const {
    const int which = list_of(position);
    const KeyList& list = lists[which];
    const int page = list_page_sizes[which].divide(entry);
    const int offset = entry - page * list.page_size;
    const uint8_t* row = list.rows.row(page, offset);
    return {{row, ballot(entry >= 0 && page < list.pages && (which == 1 || position < first_end))},
            E8m0Row::scales_of(row, offset, list.page_size)};
  }

  [[nodiscard]] __device__ uint64_t policy() const {
    return reads_once ? evict_first_policy() : evict_normal_policy();
  }

  /// Gives the merge kernel this block's task. The merge reads it before it waits, and one thread's
  /// `launch_dependents` counts for its whole block, so no other thread may call that.
  __device__ void publish(const MergeTask& merge_task) const {
    partials.merge_tasks[blockIdx.x] = merge_task;
    __threadfence();
    griddepcontrol_launch_dependents();
  }
};

/// For the paged and MLA kernels.
struct WgmmaParams : HopperParams {
  TmaCache key_tma;
  TmaCache value_tma;

  __device__ void publish_merge_task(const BlockStart& start, bool invariant) const {
    publish(invariant ? MergeTask{}
                      : RangeIterator::merge_task(schedule, static_cast<int>(blockIdx.x), start));
  }
};

/// Launches one of those kernels, then the merge.
template <auto Kernel, class Storage>
void launch_wgmma(const char* name, const AttentionCall& call, AttentionTile tile, int threads) {
  const AttentionProblem& problem = call.problem;
  StreamKSchedule schedule = StreamKSchedule::of(problem, call.requests, tile, call.device.multiprocessors);
  schedule.align_equal_requests();
  if (takes_key_lists(problem)) schedule.align_short_requests();
  WgmmaParams params{HopperParams::of(call, schedule), TmaCache::of(problem, call.keys, problem.key_dim),
                     problem.kind == AttentionKind::paged
                         ? TmaCache::of(problem, call.values, problem.value_dim)
                         : TmaCache{}};
  // An early launch scatters a group's blocks over the card. Where they share keys that leave L2 first, as in
  // a decode of 128 MLA heads, that costs an H100 up to 5%.
  const bool shares_keys = params.reads_once && schedule.blocks_per_group > 1 && !schedule.across_heads;
  const Start start = shares_keys ? Start::after_previous : Start::early;
  launch<Kernel>(name, {schedule.blocks(), threads, sizeof(Storage), call.stream, start}, params);
  launch_merge_partials(call, schedule, params.partials);
}

}  // namespace turnout::gpu::sm90
