// The decode kernel's parameters, sizes and shared memory.
#pragma once

#include "gpu/attention/sm90/decode/plan.h"
#include "gpu/attention/sm90/params.cuh"
#include "gpu/pipeline/named_barrier.cuh"

namespace turnout::gpu::sm90::decode_attention {

inline constexpr int producer_warps = warpgroup_warps;
inline constexpr int producer_rows = 8;
inline constexpr int stage_rows = producer_warps * producer_rows;
inline constexpr int max_stages = 8;
/// With more bytes in flight, memory requests queue, and some SMs finish long after the others.
inline constexpr int pipeline_bytes = 112 * 1024;
/// The tiles whose block table entries are in shared memory or on their way.
inline constexpr int lookahead = 8;
inline constexpr int latent_slices = GroupedRow::latent / GroupedRow::group;

enum class Barrier : uint8_t {
  /// One for each of the two consumer groups.
  score_exchange = 1,
  /// One for each slice.
  group_merge = 3,
};

/// How rows lie in shared memory. A copy is 2 to 4% faster if each byte keeps its offset within its 128-byte
/// line, but `ldmatrix` must not find eight rows in the same banks. So rows of whole lines are swizzled, rows
/// that are staggered in the cache stay so, and the pitch staggers any others.
struct RowLayout {
  int pitch;
  int swizzled_bits = 0;
  /// The bits of a row's address in the cache that its address here keeps.
  int kept_bits = 0;
  /// If swizzled, the maps of K and V. Their dimensions are bytes of a line, lines, offsets and pages.
  CUtensorMap maps[2] = {};
};

struct Params : HopperParams {
  DecodeSchedule decode;
  int row_bytes;
  int stages;
  RowLayout layout;
};

/// `Type` is that of the GEMMs' operands. `Columns` make a slice: one consumer warp's part of a row.
/// `KeyLists` is for the problems of `takes_key_lists`.
template <DType Type, CacheFormat Format, bool IsMla, int Columns = GroupedRow::group, bool KeyLists = false>
struct Config {
  static constexpr DType type = Type;
  static constexpr bool fp8 = Format != CacheFormat::plain;
  static constexpr bool group_scales = Format == CacheFormat::e4m3_groups;
  static constexpr bool e8m0 = Format == CacheFormat::e4m3_e8m0;
  static constexpr bool is_mla = IsMla;
  static constexpr bool key_lists = KeyLists;
  static constexpr bool has_rope = IsMla && !KeyLists;
  /// The usual rows of FP8 latents are not whole lines, and a tensor map has only one cache.
  static constexpr bool swizzles = !(IsMla && fp8) && !KeyLists;
  static constexpr int columns = Columns;
  static constexpr int slice_bytes = fp8 ? Columns : 2 * Columns;
  static constexpr int keys = IsMla ? mla_tile.keys : paged_tile.keys;
  static constexpr int max_slices =
      IsMla ? latent_slices : std::min(max_heads_per_block, max_row_bytes / slice_bytes);
  /// One consumer group takes as long over a tile of FP8 latents as memory does. Each has stages of its own.
  static constexpr int consumer_groups = IsMla && fp8 ? 2 : 1;
  static constexpr int threads = (producer_warps + consumer_groups * max_slices) * warp_size;
  /// For each thread. With fewer, ptxas makes each mma wait for the previous one to free its operands.
  static constexpr int registers = consumer_groups * max_slices == max_heads_per_block ? 168 : 192;
};

/// The pipeline's stages follow this, as many as the host chooses.
template <class C>
struct alignas(1024) SharedStorage {
  /// Read in place of an invalid key, whose row may hold anything.
  uint4 zeros[2 * line_bytes / vector_bytes];
  /// The second consumer group's accumulators, then its factors and log-sum-exps.
  float4 group_results[C::consumer_groups > 1 ? latent_slices : 1]
                      [C::consumer_groups > 1 ? C::columns / 8 + 1 : 1][warp_size];
  float4 scores[C::is_mla ? 2 * C::consumer_groups : 1][C::is_mla ? latent_slices : 1][C::keys / 8]
               [warp_size];
  int entries[lookahead][producer_warps * warp_size];
  KeyMask<C::keys> masks[max_stages];
  /// Where each row starts among the `rows`.
  uint32_t row_offsets[C::group_scales ? max_stages : 1][stage_rows];
  /// Each row's scales, two for each slice.
  alignas(8) uint16_t scales[C::e8m0 ? max_stages : 1][stage_rows][latent_slices];
  Pipeline<max_stages> pipeline;
  SplitPipeline splits;
  int warp_totals[C::threads / warp_size];
  DecodeRangeStart start;

  [[nodiscard]] __device__ const uint8_t* rows() const { return reinterpret_cast<const uint8_t*>(this + 1); }

  /// One warp calls this.
  __device__ void initialize(int slices) {
    if (lane_index() < sizeof zeros / vector_bytes) zeros[lane_index()] = {};
    if (!elect_one()) return;
    pipeline.initialize(C::group_scales ? stage_rows : producer_warps + (C::e8m0 ? stage_rows : 0),
                        slices * warp_size);
    splits.initialize(1, C::consumer_groups * slices * warp_size);
    fence_barrier_init();
  }
};

}  // namespace turnout::gpu::sm90::decode_attention
