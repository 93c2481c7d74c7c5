// What the parts of the portable tensor-core product share: its arguments, its sizes, and one block's job.
#pragma once

#include "gpu/common/block_scales.cuh"
#include "gpu/common/fast_activation.cuh"
#include "gpu/portable/moe_plan.h"
#include "gpu/runtime/matrix.cuh"

namespace turnout::gpu::portable {

/// What is made of the sums.
enum class Ending : uint8_t { slot_output, ungated, separated, interleaved };

struct ProductCall {
  WeightData weight;
  BlockScales scales;
  RowOrder order;
  SortedSlots sorted;
  int row_tiles;
  int stages;
  int top_k;

  TokenRows inputs;
  /// Otherwise by position.
  bool inputs_by_token;
  /// [input rows, groups of 128 columns], under FP8 inputs.
  const float* input_scales;

  Ending ending;
  /// Present under `gate_input`.
  Array2d input_gates;
  Array2d bias;
  FastActivation activation;
  /// [positions, `out_columns`]
  void* out;
  int out_columns;
  bool fp32_out;
};

struct Job {
  SlotTile tile;
  int first_row;
};

template <class WeightFormat, bool Narrow>
struct Config {
  using Format = WeightFormat;
  static constexpr JobShape shape = Narrow ? narrow_job : wide_job;
  static constexpr ValueOrder order{Format::bits, Format::transposed};
  static constexpr int threads = shape.waves * wave_size;
  static constexpr int resident = shape.resident;
  static constexpr int rows = shape.rows();
  static constexpr int wave_rows = shape.wave_rows;
  static constexpr int slots = shape.slots;
  static constexpr int slot_step = shape.slot_step;
  static constexpr int row_tiles = wave_rows / tile_side;
  static constexpr int slot_tiles = ceil_div(slots, tile_side);
  static constexpr int tile_slots = slots < tile_side ? slots : tile_side;
  static constexpr int columns = shape.stage_columns(order);
  static constexpr int blocks = columns / block_values;
  static constexpr int groups = ceil_div(columns, fp8_input_group);
  static constexpr int weight_block_bytes = shape.weight_block_bytes(order);
  static constexpr int input_block_bytes = shape.input_block_bytes();

  struct alignas(16) Stage {
    uint8_t weights[blocks][weight_block_bytes];
    uint4 inputs[blocks][input_block_bytes / 64][4];
    float input_scales[groups][slots];
  };
  static_assert(sizeof(Stage) == shape.stage_bytes(order));

  /// A tile of one wave's sums, by slot. It is padded for the banks' sake, and lies over the stages.
  using Spill = float[tile_slots][wave_rows + 4];
  static_assert(shape.waves * sizeof(Spill) <= sizeof(Stage));

  struct SharedStorage {
    int input_rows[slots];
    /// As many as `ProductCall::stages`.
    Stage first_stage;

    __device__ Stage& stage(int index) { return (&first_stage)[index]; }
    __device__ Spill& spill(int wave) { return reinterpret_cast<Spill*>(&first_stage)[wave]; }
  };

  using Sums = matrix::Sums[slot_tiles][row_tiles];
};

}  // namespace turnout::gpu::portable
