// The MoE for a few slots per expert under `batch_invariant`. It gives the prefill kernel's bits, since
// Hopper's mma and wgmma add 16 columns alike, and it takes them in the same order. Each GEMM is a launch.
//
// Tile: 16 weight rows, the mma's A operand, by up to 8 slots. K is not split.
// Warp roles: up to 12 consumers have a tile each; one producer loads weights and scales, and one inputs.
// Shared memory: up to 16 stages of one K iteration, and each work tile's scales whole; see `Grid`.
// Bound: memory bandwidth, and for a single token's down, the time that one warp takes to decode a row tile.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/sm90/serial/consumer.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::serial {
namespace {

constexpr int producer_warps = 2;
/// gate_up lets down start with this many stages left to load. On an H200, one token of gpt-oss then takes
/// 30.5 us; with none 36.5, and with all 32.5, since down's weights take bandwidth from gate_up's.
constexpr int lead_stages = 4;

/// One lane calls this.
__device__ __forceinline__ void load_scales(const Params& params, uint32_t to, int expert, int first_row,
                                            Mbarrier& full) {
  const ByteRows& scales = params.weight.scales;
  const int stride = static_cast<int>(scales.row_stride);
  const int rows = params.weight.rows / 2;
  const int block_rows = params.grid.warps * half_rows;
  const int half_bytes = min(block_rows, rows - first_row) * stride;
  const uint8_t* from = scales.row(expert, params.row_of(first_row, 0, rows));
  full.arrive_expect_tx(2 * half_bytes);
  tma_load_bulk(to, from, half_bytes, full, evict_first_policy());
  tma_load_bulk(to + (params.separated() ? block_rows * stride : half_bytes),
                from + (params.separated() ? rows * stride : half_bytes), half_bytes, full,
                evict_first_policy());
}

template <class Decoder>
__device__ __forceinline__ void load_weights(const Params& params, SharedStorage& shared) {
  const Grid& grid = params.grid;
  const uint64_t policy = params.evict_first ? evict_first_policy() : evict_normal_policy();
  PipelineState<max_stages> state;
  PipelineState<2> scale_state;
  for_each_work_tile(params, [&](const SlotTile& tile, int first_row, bool is_last) TURNOUT_INLINE {
    const int expert = uniform(tile.expert);
    if constexpr (Decoder::staged_scales) {
      shared.scales.producer_acquire(scale_state);
      if (elect_one()) {
        load_scales(params, shared_address(shared.scale_buffer(grid, scale_state.index)), expert, first_row,
                    shared.scales.full_barrier(scale_state));
      }
      scale_state.advance(grid.scale_buffers);
    }
    prefill::KOrder order = params.k_order();
#pragma unroll 1
    for (int left = params.k_iters; left > 0; --left, state.advance(grid.stages)) {
      const int byte = order.next() * Config<Decoder>::row_bytes;
      if (is_last && (params.is_down || left <= lead_stages)) griddepcontrol_launch_dependents();
      shared.stages.producer_acquire(state);
      if (!elect_one()) continue;
      Mbarrier& full = shared.stages.full_barrier(state);
      full.arrive_expect_tx(grid.weight_bytes);
      tma_load(shared.weights(grid, state.index), params.map, {byte, first_row, 0, expert}, full, policy);
    }
  });
}

/// A lane copies one slot's.
template <class Decoder>
__device__ __forceinline__ void load_inputs(const Params& params, SharedStorage& shared) {
  using C = Config<Decoder>;
  const Grid& grid = params.grid;
  const int slot = lane_index();
  PipelineState<max_stages> state;
  for_each_work_tile(params, [&](const SlotTile& tile, int /*first_row*/, bool /*is_last*/) TURNOUT_INLINE {
    int row = tile.first + min(slot, tile.count - 1);
    if (!params.is_down)
      row = params.slots_per_row.divide(static_cast<int>(load_relaxed<uint32_t>(params.sorted.order + row)));
    const uint16_t* from = params.in.row(row);
    if (params.is_down) griddepcontrol_wait();
    prefill::KOrder order = params.k_order();
#pragma unroll 1
    for (int left = params.k_iters; left > 0; --left, state.advance(grid.stages)) {
      const int column = order.next() * C::columns;
      const int bytes = 2 * min(C::columns, params.weight.columns - column);
      Mbarrier& full = shared.stages.full_barrier(state);
      shared.stages.producer_acquire(state);
      if (slot == 0) full.arrive_expect_tx(tile.count * bytes);
      __syncwarp();
      if (slot < tile.count) {
        tma_load_bulk(shared.inputs(grid, state.index) + slot * input_pitch(Decoder::bits), from + column,
                      bytes, full, evict_normal_policy());
      }
      __syncwarp();
    }
  });
  // Later work waits only for this kernel, even if it has nothing to do.
  griddepcontrol_wait();
}

/// Only down's inputs wait for gate_up, which lets it start once the sort has ended.
template <class Decoder>
__global__ void __launch_bounds__((producer_warps + max_warps) * warp_size, 2)
    serial_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.map);
    shared.stages.initialize(producer_warps, params.grid.warps * warp_size);
    shared.scales.initialize(1, params.grid.warps * warp_size);
    fence_barrier_init();
  }
  __syncthreads();
  if (!params.is_down) griddepcontrol_wait();
  const int warp = warp_index() - params.grid.warps;
  if (warp < 0) {
    run_consumer<Decoder>(params, shared, warp_index());
  } else if (warp == 0) {
    load_weights<Decoder>(params, shared);
  } else {
    load_inputs<Decoder>(params, shared);
  }
}

template <class Decoder>
void launch_gemm(const MoeCall& call, bool is_down, TokenRows in, TokenRows out) {
  using C = Config<Decoder>;
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const WeightData& weight = is_down ? experts.down : experts.gate_up;
  const Grid grid = Grid::of(problem, call.device, is_down);
  const GateLayout layout = is_down ? GateLayout::none : experts.gate_layout;
  const int64_t stride = weight.values.row_stride;
  const bool separated = layout == GateLayout::separated;
  Params params{
      swizzled_tensor_map(weight.values.data, {weight.row_bytes(), weight.rows / 2, 2, weight.experts},
                          {separated ? stride : 2 * stride, separated ? weight.rows / 2 * stride : stride,
                           weight.values.expert_stride},
                          {C::row_bytes, grid.warps * half_rows, 2}),
      weight,
      Biases(is_down ? experts.down_bias : experts.gate_up_bias),
      in,
      out,
      is_down,
      layout,
      ceil_div(weight.columns, C::columns),
      weight.row_bytes() % 256 != 0,
      grid.scale_buffers == 1 || (C::row_bytes == 128 && (weight.row_bytes() | stride) % 256 == 0),
      grid,
      FastDivmod(ceil_div(weight.rows / tile_rows, grid.warps)),
      SortedSlots::of(call),
      max_slot_tiles(problem, tile_shape),
      FastActivation(experts.activation),
      problem.gate_input && !is_down ? call.choices.gates : Array2d{},
      problem.top_k,
      FastDivmod(problem.top_k)};
  prefill::KOrder order = params.k_order();
  for (int turn = 0; Decoder::staged_scales && turn < params.k_iters; ++turn)
    params.k_tile_scales[turn] = order.next() * Decoder::staged_scale_bytes;
  launch<serial_kernel<Decoder>>("launching the serial kernel",
                                 {grid.blocks, (producer_warps + grid.warps) * warp_size,
                                  static_cast<size_t>(grid.shared_bytes), call.stream, Start::early},
                                 params);
}

}  // namespace

void run(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const bool copies = prefill::copies_inputs(problem);
  const TokenRows inputs = copies ? TokenRows{call.region<uint16_t>(Region::inputs), experts.hidden} : call.x;
  const TokenRows intermediate{call.region<uint16_t>(Region::intermediate), experts.intermediate};
  launch_sort_and_copy(call, tile_shape, copies ? std::optional(prefill::input_form(experts)) : std::nullopt);
  with_decoder(experts.down.format, problem.dtype, [&]<class Decoder>(Decoder) {
    if constexpr (takes(Decoder::format, Decoder::dtype)) {
      launch_gemm<Decoder>(call, false, inputs, intermediate);
      launch_gemm<Decoder>(call, true, intermediate,
                           {call.region<uint16_t>(Region::slot_outputs), experts.hidden});
    }
  });
  launch_combine(call);
}

}  // namespace turnout::gpu::sm90::serial
