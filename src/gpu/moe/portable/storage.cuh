// What the parts of the portable tensor-core GEMM share: its parameters, its sizes and its shared memory.
#pragma once

#include "gpu/dequant/block_scales.cuh"
#include "gpu/moe/activation.cuh"
#include "gpu/moe/portable/plan.h"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu::portable {

/// What the epilogue computes: down's output, or the activation in one of gate_up's layouts.
enum class EpilogueKind : uint8_t { slot_output, ungated, separated, interleaved };

struct GemmParams {
  WeightData weight;
  BlockScales scales;
  RowOrder order;
  SortedSlots sorted;
  int row_tiles;
  int stages;
  int top_k;

  TokenRows inputs;
  /// Otherwise its rows are by position.
  bool inputs_by_token;
  /// [input rows, groups of 128 columns], under FP8 inputs.
  const float* input_scales;

  EpilogueKind epilogue;
  /// Present under `gate_input`.
  Array2d input_gates;
  Array2d bias;
  FastActivation activation;
  /// [positions, `out_columns`]
  void* out;
  int out_columns;
  bool fp32_out;
};

__device__ inline int input_row(const GemmParams& gemm, int position) {
  return gemm.inputs_by_token ? gemm.sorted.order[position] / gemm.top_k : position;
}

struct WorkTile {
  SlotTile tile;
  int first_row;
};

/// Only dense weights may be `Transposed`, that is, have contiguous columns.
template <class WeightDecoder, bool Narrow, bool Transposed>
struct Config {
  using Decoder = WeightDecoder;
  static constexpr bool transposed = Transposed;
  static constexpr WorkTileShape shape = Narrow ? narrow_tile : wide_tile;
  static constexpr int threads = shape.waves * wave_size;
  /// AMD's waves hold a stage in registers too, and would spill if as many blocks had to fit.
  static constexpr int blocks_per_sm =
      wave_size == 64 ? ceil_div(shape.blocks_per_sm, 3) : shape.blocks_per_sm;
  static constexpr int waves = shape.waves;
  static constexpr int rows = shape.rows();
  static constexpr int wave_rows = shape.wave_rows;
  static constexpr int slots = shape.slots;
  static constexpr int slot_step = shape.slot_step;
  static constexpr int row_tiles = wave_rows / tile_side;
  static constexpr int slot_tiles = ceil_div(slots, tile_side);
  static constexpr int tile_slots = slots < tile_side ? slots : tile_side;
  static constexpr int columns = shape.stage_columns(Decoder::bits);
  static constexpr int blocks = columns / block_columns;
  static constexpr int block_vectors = Decoder::bits / 4;
  static constexpr int groups = ceil_div(columns, fp8_input_group);
  static constexpr bool dense = Decoder::scaling == Scaling::none;
  /// A line is what is contiguous in a weight: a row, or a column if it is transposed.
  static constexpr int lines = transposed ? columns : rows;
  static constexpr int line_vectors = transposed ? rows / 8 : blocks * block_vectors;
  static constexpr int input_vectors = columns / 8;

  /// The swizzle's unit is what is read of a row at once: a vector if dense, else a block of 32 columns.
  struct alignas(128) Stage {
    uint4 weights[lines * line_vectors];
    uint4 inputs[slots * input_vectors];
    float input_scales[groups][slots];

    /// The address of vector `vector + more`. The two must share no bit. `more` is the same for all lanes,
    /// and is cheaper to apply.
    __device__ uint4* weight(int line, int vector, int more = 0) {
      return find(weights, swizzled(line, vector, line_vectors, dense ? 1 : block_vectors), more);
    }
    __device__ uint4* input(int slot, int vector, int more = 0) {
      return find(inputs, swizzled(slot, vector, input_vectors, dense ? 1 : 4), more);
    }

   private:
    static __device__ uint4* find(uint4* tile, unsigned place, unsigned more) {
      return reinterpret_cast<uint4*>(reinterpret_cast<uint8_t*>(tile + more / 8 * 8) +
                                      (16 * place ^ more % 8 * 16));
    }
  };
  static_assert(sizeof(Stage) == shape.stage_bytes(Decoder::bits));

  /// One wave's accumulators for 16 slots. It is padded against bank conflicts, and reuses the first stage.
  using EpilogueBuffer = float[tile_slots][wave_rows + 4];
  static_assert(shape.waves * sizeof(EpilogueBuffer) <= sizeof(Stage));

  struct SharedStorage {
    /// Where each slot's row of `GemmParams::inputs` starts.
    int64_t input_offsets[slots];
    /// The others follow it, `GemmParams::stages` in all.
    Stage first_stage;

    __device__ Stage& stage(int index) { return (&first_stage)[index]; }
    __device__ EpilogueBuffer& epilogue_buffer(int wave) {
      return reinterpret_cast<EpilogueBuffer*>(&first_stage)[wave];
    }
  };

  static_assert(sizeof(SharedStorage) == shape.header_bytes() + sizeof(Stage));

  using Accumulators = matrix::Accumulator[slot_tiles][row_tiles];
};

}  // namespace turnout::gpu::portable
