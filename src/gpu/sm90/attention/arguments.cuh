// What the paged and the latent kernel are launched with.
#pragma once

#include "gpu/sm90/attention/plan.h"
#include "gpu/sm90/attention/producer.cuh"
#include "gpu/sm90/tensor_map.h"

namespace turnout::gpu::sm90 {

/// A 16-bit cache as the tensor copy engine sees it, where its pages hold whole boxes.
struct BoxedCache {
  CUtensorMap map = {};
  bool usable = false;

  static BoxedCache of(const AttentionProblem& problem, const PagedRows& rows, int dim) {
    constexpr int64_t max_stride = int64_t{1} << 40;
    const std::array<int64_t, 3> strides{
        rows.row_stride, problem.kv_heads > 1 ? rows.head_stride : rows.row_stride, rows.page_stride};
    if (problem.format != CacheFormat::plain || problem.kind == AttentionKind::sparse_mla ||
        problem.page_size < box_rows || problem.pages == 0 || std::ranges::min(strides) <= 0 ||
        std::ranges::max(strides) >= max_stride) {
      return {};
    }
    return {swizzled_tensor_map(rows.data, {2 * dim, problem.page_size, problem.kv_heads, problem.pages},
                                strides, {block_row_bytes, box_rows, 1}),
            true};
  }

  /// Starts the copies of this warp's keys into `tile`, by boxes if it can, and arrives on `full`. The first
  /// `Sure` blocks of a row are known to be full.
  template <int Sure = 0, class Rows>
  __device__ __forceinline__ void fetch(Rows& tile, const PagedRows& rows, int dim, const OwnKey& key,
                                        int head, FullBarrier& full, uint64_t policy) const {
    if (usable && key.in_boxes()) {
      tile.copy_boxes(map, key.page, key.offset, head, full, policy);
    } else {
      tile.template copy<0, Sure>(key.in(rows, head), 2 * dim, policy);
      full.arrive_after_stores();
    }
    full.arrive_after_copies();
  }
};

struct Attention {
  BoxedCache key_boxes;
  BoxedCache value_boxes;
  Gather gather;
  PagedRows keys;
  PagedRows values;
  CacheScale key_scale;
  CacheScale value_scale;
  CacheFormat format;
  int key_dim;
  int value_dim;
  float scale;
  float softcap;
  Array2d sinks;
  AttentionRows out;
  Partials partials;
  /// No key is read again later, so each should leave L2 first.
  bool reads_once = false;

  static Attention of(const AttentionCall& call, AttentionTile tile, int blocks_per_sm = 1) {
    const AttentionProblem& problem = call.problem;
    Attention attention{
        BoxedCache::of(problem, call.keys, problem.key_dim),
        problem.kind == AttentionKind::paged ? BoxedCache::of(problem, call.values, problem.value_dim)
                                             : BoxedCache{},
        {Shares::of(problem, call.requests, tile, blocks_per_sm * call.device.multiprocessors), problem.pages,
         FastDivisor(problem.page_size), call.q},
        call.keys,
        call.values,
        call.key_scale,
        call.value_scale,
        problem.format,
        problem.key_dim,
        problem.value_dim,
        call.scale,
        problem.softcap,
        call.sinks,
        call.out,
        Partials::of(call, tile)};
    attention.partials.transposed = problem.value_dim % 32 == 0;
    // The tokens of a sparse prefill choose from the same keys; so few of them are a decode.
    const bool shares_keys =
        problem.kind == AttentionKind::sparse_mla && problem.tokens > 2 * call.device.multiprocessors;
    const int64_t band_rows = attention.gather.shares.band_rows.value();
    attention.reads_once =
        !shares_keys && int64_t{problem.tokens} * problem.group() <= problem.requests * band_rows;
    return attention;
  }

  [[nodiscard]] __device__ uint64_t policy() const {
    return reads_once ? read_once_policy() : ordinary_policy();
  }

  /// Tells the merge what it needs of this block. One thread calls it, and no other lets the merge start.
  __device__ void record_cut(const ShareStart& start) const {
    const int block = static_cast<int>(blockIdx.x);
    partials.cuts[block] = ShareWalk(gather.shares, block, start).cut(gather.shares);
    __threadfence();
    let_next_kernel_start();
  }
};

}  // namespace turnout::gpu::sm90
