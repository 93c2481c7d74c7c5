// The portable MoE kernel's GEMMs in fp32, for weights of any dtype and stride that the tensor cores cannot
// read. The intermediate stays in fp32, so FP8 inputs are quantised as they are staged.
//
// Tile: 64 weight rows by 16 slots, 128 columns at a time.
// Warp roles: none.
// Shared memory: that tile's weights and inputs, 41 KiB.
// Bound: decoding one weight at a time. It is some 40 times slower than the tensor-core kernel.
#include "gpu/moe/portable/plan.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;
constexpr int warp_slots = scalar_tile.width / warps;
constexpr int tile_columns = fp8_input_group;
/// A lane owns two rows: the gate and the up of one channel, or two plain rows 32 apart.
constexpr int tile_rows = 2 * warp_size;

struct ScalarParams {
  ExpertsData experts;
  SortedSlots sorted;
  TokenRows x;
  /// Present under `gate_input`.
  Array2d input_gates;
  float* intermediate;
  uint16_t* slot_outputs;
  DType dtype;
  int top_k;
  int row_tiles;
};

struct Staged {
  /// Padded, so that lanes reading one column of different rows use different banks.
  float weights[tile_rows][tile_columns + 1];
  float inputs[scalar_tile.width][tile_columns];
};
static_assert(sizeof(Staged) <= scalar_shared_bytes);

/// The weight's row behind row `index` of a tile, or -1 past the end.
template <bool GateUp>
__device__ int weight_row(const ExpertsData& experts, int row_tile, int index) {
  if (GateUp && experts.gated()) {
    const int channel = row_tile * warp_size + index % warp_size;
    if (channel >= experts.intermediate) return -1;
    return index < warp_size ? experts.gate_row(channel) : experts.up_row(channel);
  }
  const int row = row_tile * tile_rows + index;
  return row < (GateUp ? experts.intermediate : experts.hidden) ? row : -1;
}

template <bool GateUp>
__device__ void stage_weights(const ExpertsData& experts, int expert, int row_tile, int first_column,
                              Staged& staged) {
  const WeightData& weight = GateUp ? experts.gate_up : experts.down;
  const int columns = min(tile_columns, weight.columns - first_column);
  const bool transposed = weight.column_stride != 1;
  for (int at = static_cast<int>(threadIdx.x); at < tile_rows * columns; at += threads) {
    const int index = transposed ? at % tile_rows : at / columns;
    const int column = transposed ? at / tile_rows : at % columns;
    const int row = weight_row<GateUp>(experts, row_tile, index);
    staged.weights[index][column] = row >= 0 ? weight.value<float>(expert, row, first_column + column) : 0.0F;
  }
}

/// One warp stages the input of the slot at `position`.
template <bool GateUp>
__device__ void stage_input(const ScalarParams& gemm, int expert, int position, int first_column,
                            float* staged) {
  const ExpertsData& experts = gemm.experts;
  const int columns = GateUp ? experts.hidden : experts.intermediate;
  const void* row = GateUp ? static_cast<const void*>(gemm.x.row(gemm.sorted.order[position] / gemm.top_k))
                           : gemm.intermediate + int64_t{position} * columns;
  float largest = 0;
  for (int i = lane_index(); i < tile_columns; i += warp_size) {
    const int column = first_column + i;
    staged[i] = column < columns ? load_float(row, GateUp ? gemm.dtype : DType::fp32, column) : 0.0F;
    largest = fmaxf(largest, fabsf(staged[i]));
  }
  if (!experts.fp8_inputs()) return;
  const Array2d& static_scale = GateUp ? experts.gate_up_input_scale : experts.down_input_scale;
  const DType fp8 = (GateUp ? experts.gate_up : experts.down).fp8_dtype();
  const float scale = fp8_input_scale(static_scale, expert, float_from_bits(warp_max(bits_of(largest))), fp8);
  for (int i = lane_index(); i < tile_columns; i += warp_size)
    staged[i] = nearest_fp8(staged[i] / scale, fp8) * scale;
}

template <bool GateUp>
__device__ void epilogue(const ScalarParams& gemm, int expert, int row_tile, int64_t position, float2 acc) {
  const ExpertsData& experts = gemm.experts;
  if (GateUp) {
    const int slot = gemm.sorted.order[position];
    const float gate = gemm.input_gates.at_or(slot / gemm.top_k, slot % gemm.top_k, 1.0F);
    acc = {acc.x * gate, acc.y * gate};
  }
  float* intermediate = gemm.intermediate + position * experts.intermediate;
  if (GateUp && experts.gated()) {
    const int channel = row_tile * warp_size + lane_index();
    if (channel < experts.intermediate)
      intermediate[channel] = experts.activate(expert, channel, acc.x, acc.y);
    return;
  }
  for (int half = 0; half < 2; ++half) {
    const int row = weight_row<GateUp>(experts, row_tile, half * warp_size + lane_index());
    const float sum = half == 0 ? acc.x : acc.y;
    if (row < 0) return;
    if (GateUp) {
      intermediate[row] = experts.activate(expert, row, sum, sum);
    } else {
      gemm.slot_outputs[position * experts.hidden + row] =
          half_code(sum + experts.down_bias.at_or(expert, row, 0.0F), gemm.dtype);
    }
  }
}

template <bool GateUp>
__device__ void multiply_tile(const ScalarParams& gemm, const SlotTile& tile, int row_tile, Staged& staged) {
  const int columns = GateUp ? gemm.experts.hidden : gemm.experts.intermediate;
  const int warp = warp_index();
  const int lane = lane_index();
  float2 acc[warp_slots] = {};
  for (int first_column = 0; first_column < columns; first_column += tile_columns) {
    stage_weights<GateUp>(gemm.experts, tile.expert, row_tile, first_column, staged);
    for (int slot = warp; slot < tile.count; slot += warps) {
      stage_input<GateUp>(gemm, tile.expert, tile.first + slot, first_column, staged.inputs[slot]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < warp_slots; ++i) {
      if (warp + i * warps >= tile.count) break;
      for (int column = 0; column < min(tile_columns, columns - first_column); ++column) {
        const float input = staged.inputs[warp + i * warps][column];
        acc[i] = {fmaf(staged.weights[lane][column], input, acc[i].x),
                  fmaf(staged.weights[warp_size + lane][column], input, acc[i].y)};
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < warp_slots; ++i) {
    if (warp + i * warps < tile.count)
      epilogue<GateUp>(gemm, tile.expert, row_tile, tile.first + warp + i * warps, acc[i]);
  }
}

template <bool GateUp>
__global__ void __launch_bounds__(threads) scalar_kernel(const __grid_constant__ ScalarParams gemm) {
  __shared__ Staged staged;
  griddepcontrol_wait();
  const int64_t items = int64_t{gemm.sorted.header->count} * gemm.row_tiles;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    const SlotTile tile = gemm.sorted.tiles()[item / gemm.row_tiles];
    multiply_tile<GateUp>(gemm, tile, static_cast<int>(item % gemm.row_tiles), staged);
  }
}

template <bool GateUp>
void launch_tiles(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const ScalarParams gemm{experts,
                          SortedSlots::of(call),
                          call.x,
                          problem.gate_input ? call.choices.gates : Array2d{},
                          call.region<float>(Region::intermediate),
                          call.region<uint16_t>(Region::slot_outputs),
                          problem.dtype,
                          problem.top_k,
                          ceil_div(GateUp ? experts.gate_up.rows : experts.down.rows, tile_rows)};
  const int blocks = grid_blocks(int64_t{max_slot_tiles(problem, scalar_tile)} * gemm.row_tiles);
  launch<scalar_kernel<GateUp>>("launching the portable kernel",
                                {blocks, threads, 0, call.stream, Start::early}, gemm);
}

}  // namespace

void launch_scalar_gemm(const MoeCall& call, GemmKind which) {
  if (which == GemmKind::gate_up) return launch_tiles<true>(call);
  launch_tiles<false>(call);
}

}  // namespace turnout::gpu::portable
