// What the attention kernels are launched with.
#pragma once

#include "gpu/attention/sm90/plan.h"
#include "gpu/attention/sm90/producer.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90 {

/// A 16-bit cache as the tensor copy engine sees it, where its pages hold whole boxes.
struct BoxedCache {
  CUtensorMap map = {};
  bool usable = false;

  static BoxedCache of(const AttentionProblem& problem, const PagedRows& rows, int dim) {
    const std::array<int64_t, 3> strides{
        rows.row_stride, problem.kv_heads > 1 ? rows.head_stride : rows.row_stride, rows.page_stride};
    if (problem.format != CacheFormat::plain || problem.kind == AttentionKind::sparse_mla ||
        problem.page_size < box_rows || problem.pages == 0 || !can_map(strides)) {
      return {};
    }
    return {swizzled_tensor_map(rows.data, {2 * dim, problem.page_size, problem.kv_heads, problem.pages},
                                strides, {block_row_bytes, box_rows, 1}),
            true};
  }

  /// `Tile::copy` of this warp's keys, by boxes if it can. It arrives on `full`.
  template <int Sure, int First, int End, class Rows>
  __device__ __forceinline__ void fetch(Rows& tile, const PagedRows& rows, int dim, const OwnKey& key,
                                        int head, Mbarrier& full, uint64_t policy) const {
    if (usable && key.in_boxes()) {
      tile.template copy_boxes<First, End>(map, key.page, key.offset, head, full, policy);
    } else {
      tile.template copy<Sure, First, End>(key.in(rows, head), 2 * dim, policy);
      full.arrive();
    }
    full.arrive_on_cp_async();
  }
};

struct Attention : AttentionArguments {
  /// No key is read again later, so each should leave L2 first.
  bool reads_once = false;

  static Attention of(const AttentionCall& call, const Shares& shares) {
    const AttentionProblem& problem = call.problem;
    Attention attention{AttentionArguments::of(call, shares)};
    attention.partials.transposed = problem.value_dim % 32 == 0;
    // The tokens of a sparse prefill choose from the same keys; so few of them are a decode.
    const bool shares_keys =
        problem.kind == AttentionKind::sparse_mla && problem.tokens > 2 * call.device.multiprocessors;
    attention.reads_once = !shares_keys && shares.is_decode();
    return attention;
  }

  [[nodiscard]] __device__ uint64_t policy() const {
    return reads_once ? evict_first_policy() : evict_normal_policy();
  }

  /// Tells the merge what it needs of this block. One thread calls it, and no other lets the merge start.
  __device__ void record(const Cut& cut) const {
    partials.cuts[blockIdx.x] = cut;
    __threadfence();
    griddepcontrol_launch_dependents();
  }
};

/// For the kernels that multiply by wgmma.
struct Wide : Attention {
  BoxedCache key_boxes;
  BoxedCache value_boxes;

  __device__ void record_cut(const ShareStart& start) const {
    record(ShareWalk(shares, static_cast<int>(blockIdx.x), start).cut(shares));
  }
};

/// Launches one of those kernels, then the merge.
template <auto Kernel, class Storage>
void launch_wide(const char* name, const AttentionCall& call, AttentionTile tile, int threads) {
  const AttentionProblem& problem = call.problem;
  Shares shares = Shares::of(problem, call.requests, tile, call.device.multiprocessors);
  shares.align_equal_requests();
  Wide wide{Attention::of(call, shares), BoxedCache::of(problem, call.keys, problem.key_dim),
            problem.kind == AttentionKind::paged ? BoxedCache::of(problem, call.values, problem.value_dim)
                                                 : BoxedCache{}};
  launch<Kernel>(name, {shares.blocks(), threads, sizeof(Storage), call.stream, Start::after_previous}, wide);
  launch_merge_partials(call, shares, wide.partials);
}

}  // namespace turnout::gpu::sm90
