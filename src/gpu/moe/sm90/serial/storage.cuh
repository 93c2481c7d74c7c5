// What the serial kernel's warp roles share: its parameters, its shared memory and its walk over the work.
#pragma once

#include "gpu/moe/sm90/gemm.cuh"
#include "gpu/moe/sm90/serial/plan.h"

namespace turnout::gpu::sm90::serial {

template <class Decoder>
struct Config {
  /// Of each weight row, in one stage. They are prefill's, so that its order of K iterations applies.
  static constexpr int columns = prefill::stage_columns(Decoder::bits);
  static constexpr int row_bytes = columns * Decoder::bits / 8;
  static constexpr int blocks = columns / block_columns;
  static constexpr int input_bytes = tile_shape.width * input_pitch(Decoder::bits);
  static constexpr InputOrder order = input_order(Decoder::bits, false);
};

/// Of one GEMM.
struct Params {
  /// Dimensions: bytes of a row, rows of a half, halves, experts. A box is one stage.
  CUtensorMap map;
  WeightData weight;
  Biases biases;
  /// gate_up reads rows by token; down reads them by position. Both write by position.
  TokenRows in;
  TokenRows out;
  bool is_down;
  GateLayout layout;
  int k_iters;
  bool from_both_ends;
  bool evict_first;
  Grid grid;
  /// The work tiles of one slot tile.
  FastDivmod row_groups;
  SortedSlots sorted;
  int max_slot_tiles;
  FastActivation activation;
  /// Present for gate_up under `gate_input`.
  Array2d input_gates;
  int top_k;
  FastDivmod slots_per_row;
  /// Where each K iteration's scales start in a row, in `k_order`. One more is read, and not used.
  int k_tile_scales[max_scale_bytes / k_tile_blocks + 1] = {};

  [[nodiscard]] TURNOUT_HOST_DEVICE prefill::KOrder k_order() const { return {k_iters, from_both_ends}; }
  [[nodiscard]] TURNOUT_HOST_DEVICE bool separated() const { return layout == GateLayout::separated; }

  /// The row behind row `index` of a half, in a matrix whose halves have `rows` each.
  [[nodiscard]] __device__ int row_of(int index, int half, int rows) const {
    return separated() ? half * rows + index : 2 * index + half;
  }
};

struct SharedStorage {
  Pipeline<max_stages> stages;
  Pipeline<2> scales;

  [[nodiscard]] __device__ uint32_t weights(const Grid& grid, int stage) const {
    return shared_address(this) + Grid::barrier_bytes + stage * grid.weight_bytes;
  }
  [[nodiscard]] __device__ uint32_t inputs(const Grid& grid, int stage) const {
    return shared_address(this) + grid.inputs_offset() + stage * grid.input_bytes;
  }
  [[nodiscard]] __device__ const uint8_t* scale_buffer(const Grid& grid, int buffer) const {
    return reinterpret_cast<const uint8_t*>(this) + grid.scales_offset() + buffer * grid.scale_bytes;
  }
};
static_assert(sizeof(SharedStorage) <= Grid::barrier_bytes);

/// Calls `body(slot tile, first row of each half, whether it is the last)` with each of the block's work
/// tiles. Every role does so for itself, and loads each slot tile one work tile ahead.
template <class Body>
__device__ __forceinline__ void for_each_work_tile(const Params& params, Body body) {
  const auto load = [&](int work) TURNOUT_INLINE {
    return load_relaxed<uint4>(params.sorted.tiles() +
                               min(params.row_groups.divide(work), params.max_slot_tiles - 1));
  };
  int work = static_cast<int>(blockIdx.x);
  uint4 next = load(work);
  const int end = uniform(static_cast<int>(load_relaxed<uint32_t>(&params.sorted.header->count))) *
                  params.row_groups.value();
#pragma unroll 1
  for (; work < end; work += params.grid.blocks) {
    SlotTile tile = __builtin_bit_cast(SlotTile, next);
    tile.count = uniform(tile.count);
    next = load(work + params.grid.blocks);
    const int group = work - params.row_groups.divide(work) * params.row_groups.value();
    body(tile, group * params.grid.warps * half_rows, work + params.grid.blocks >= end);
  }
}

}  // namespace turnout::gpu::sm90::serial
