// What the wgmma kernel's warps share: its configuration, its parameters and its shared memory.
#pragma once

#include "gpu/dequant/decoders.cuh"
#include "gpu/linear/sm90/wgmma/plan.h"
#include "gpu/pipeline/pipeline.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::linear_wgmma {

inline constexpr int max_chunk_row_bytes = 64;
inline constexpr int reorder_threads = 2 * warp_size;

template <class DecoderType, int Width, bool Transposed = false>
struct Config {
  using Decoder = DecoderType;
  static constexpr int width = Width;
  static constexpr bool transposed = Transposed;
  static constexpr bool is_dense = Decoder::scaling == Scaling::none;
  static constexpr int columns = step_columns(Decoder::bits);
  static constexpr int step_bytes = columns * Decoder::bits / 8;
  static constexpr int max_rows = max_warpgroups(Decoder::bits, Width) * warpgroup_rows;
  /// Of a stage's weights.
  static constexpr int max_boxes = ceil_div(max_rows, Transposed ? warpgroup_rows : max_box_rows);
  /// Those that follow the consumers.
  static constexpr int other_threads = 2 * warp_size + (is_dense ? warp_size : reorder_threads);
  static constexpr int max_threads = max_warpgroups(Decoder::bits, Width) * warpgroup_size + other_threads;
};

/// The stages follow this, and then the parts that `Layout` places.
struct alignas(1024) SharedStorage {
  Pipeline<max_stages> pipeline;
  /// A stage's x has arrived, and is still to be reordered.
  Mbarrier x_loaded[max_stages];
  /// For each consumer warp: the other blocks' partial sums have arrived.
  Mbarrier summed[warp_size];
  /// The consumers' first loads of scales are on their way.
  Mbarrier scales_requested;
  /// The kernel before this one has ended.
  Mbarrier started;

  [[nodiscard]] __device__ uint8_t* stages() { return reinterpret_cast<uint8_t*>(this + 1); }
};

/// Offsets count from the first stage.
struct Layout {
  int stages;
  int stage_bytes;
  /// If 0, the partial sums take the stages' place.
  int partials_offset;
  int scales_offset;
  /// Scales are staged for this many steps at a time, in so many bytes for each row.
  int chunk_steps;
  int scale_row_bytes;
  /// From one chunk's scales to the next's, and from a chunk's scales to its zero points.
  int chunk_bytes;
  int zeros_offset;
  int bytes;
};

/// What a block brings to L2 of each of its rows, or of a transposed weight's columns.
struct Prefetch {
  RowPrefetch lines;
  /// From the start of the block's first step.
  int skipped_bytes;
  /// A later start would run past the row's end.
  int last_start;
  /// The block then needs no more from memory.
  bool is_all;
};

struct WorkTile {
  int matrix;
  int first_row;
  int first_token;
  int split;
  int first_step;
  int steps;
};

struct Params {
  /// Dimensions: bytes of a row, rows, matrices. A transposed weight's rows are its columns here.
  CUtensorMap weight_map;
  /// Dimensions: bytes of a row, tokens, matrices.
  CUtensorMap x_map;
  Tiling tiling;
  Layout layout;
  int split_bits;
  FastDivmod token_groups;
  FastDivmod row_groups;
  int all_steps;
  int box_rows;
  int tokens;
  /// Those of a tile that are loaded. TMA is slow to fill rows past the last with zeros.
  int loaded_tokens;
  /// TMA cannot step by 0, so such a dimension of `x_map` has one element.
  bool tokens_repeat;
  bool matrices_repeat;
  /// Its loads need not wait for the previous kernel.
  bool weight_ready;
  /// Its rows are whole, aligned runs of four 16-bit values, and all tokens have the same bias.
  bool out_is_plain;
  LinearOutput out;
  WeightData weight;
  BlockScales scales;
  Prefetch prefetch;
  /// The aligned 16 bytes within which the scales end, and the same for the zero points.
  const uint8_t* ends[2];

  [[nodiscard]] __device__ WorkTile work_tile() const {
    const int block = static_cast<int>(blockIdx.x);
    const int cluster = block >> split_bits;
    const int group = token_groups.divide(cluster);
    const int matrix = row_groups.divide(group);
    const int split = block & (tiling.splits - 1);
    const int first_step = split * tiling.steps;
    return {matrix,
            (group - matrix * tiling.row_groups) * tiling.rows,
            (cluster - group * tiling.token_groups) * tiling.tokens,
            split,
            first_step,
            clamped(all_steps - first_step, 0, tiling.steps)};
  }
};

using State = PipelineState<max_stages>;

__device__ inline uint32_t stage_address(const Params& params, SharedStorage& shared, const State& state) {
  return shared_address(shared.stages()) + state.index * params.layout.stage_bytes;
}

}  // namespace turnout::gpu::sm90::linear_wgmma
