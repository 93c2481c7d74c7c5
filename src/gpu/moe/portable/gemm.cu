// Either GEMM of the portable MoE kernel, on the tensor cores.
//
// Tile: weight rows, decoded in registers, by slots: 64 by 8 if narrow, and 256 by 128 if wide.
// Warp roles: none. Each of four or eight waves loads, multiplies and runs the epilogue.
// Shared memory: as many stages of 9 to 49 KiB as fit, up to four.
// Bound: global memory for a narrow tile, and shared memory's bandwidth for a wide one.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/portable/epilogue.cuh"
#include "gpu/moe/portable/loader.cuh"
#include "gpu/moe/portable/mainloop.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

/// Neighbouring work tiles take the same weight rows for each slot tile of a group, and so share them in L2.
__device__ WorkTile work_tile_at(const GemmParams& gemm, int64_t item, int rows) {
  const int index = static_cast<int>(item / gemm.row_tiles);
  const int row_tile = static_cast<int>(item - int64_t{index} * gemm.row_tiles);
  const SlotTile tile = gemm.sorted.tiles()[index];
  if (tile.group_size == 1) return {tile, row_tile * rows};
  const int within = tile.index_in_group * gemm.row_tiles + row_tile;
  return {gemm.sorted.tiles()[index - tile.index_in_group + within % tile.group_size],
          within / tile.group_size * rows};
}

template <class Config>
__device__ __forceinline__ void run_work_tile(const GemmParams& gemm, const WorkTile& work) {
  auto& shared = shared_storage<typename Config::SharedStorage>();
  Mainloop<Config> mainloop(gemm, work);
  if (thread_index() < Config::slots) {
    shared.input_offsets[thread_index()] =
        input_row(gemm, work.tile.first + min(thread_index(), work.tile.count - 1)) * gemm.inputs.stride;
  }
  __syncthreads();
  StageLoader<Config> loader(gemm, work, shared.input_offsets);
  typename Config::Accumulators acc = {};
  const bool has_rows = work.first_row + wave_index() * Config::wave_rows < gemm.weight.rows;
  const int ahead = has_cp_async ? gemm.stages - 1 : 1;
  // Where a block is alone on its SM, half its waves copy while the others keep the tensor cores busy.
  const bool copies_late = Config::blocks_per_sm == 1 && ahead > 1 && wave_index() >= Config::waves / 2;
  int filled = 0;
  for (int column = -ahead * Config::columns; column < gemm.weight.columns; column += Config::columns) {
    if (column >= 0) {
      cp_async_wait(ahead - 1);
      __syncthreads();
    }
    const int next_column = column + ahead * Config::columns;
    const auto copy = [&, to = filled]() TURNOUT_INLINE {
      if (next_column < gemm.weight.columns) loader.start(next_column, shared.stage(to));
      cp_async_commit();
    };
    const bool multiplies = column >= 0 && has_rows;
    // The stage after the one being filled is the oldest.
    if (has_cp_async) filled = filled == ahead ? 0 : filled + 1;
    if (multiplies) mainloop.begin_stage(column);
    if (!copies_late) copy();
    if (multiplies) mainloop.add(shared.stage(filled), column, acc);
    if (copies_late) copy();
    if (!has_cp_async && next_column < gemm.weight.columns) {
      __syncthreads();
      loader.finish();
    }
  }
  const Epilogue<Config> epilogue(gemm, work);
  __syncthreads();
  epilogue.run(acc, shared.epilogue_buffer(wave_index()));
}

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    gemm_kernel(const __grid_constant__ GemmParams gemm) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int64_t items = int64_t{gemm.sorted.header->count} * gemm.row_tiles;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x)
    run_work_tile<Config>(gemm, work_tile_at(gemm, item, Config::rows));
}

EpilogueKind epilogue_kind(const ExpertsData& experts, GemmKind which) {
  if (which == GemmKind::down) return EpilogueKind::slot_output;
  if (!experts.gated()) return EpilogueKind::ungated;
  return experts.gate_layout == GateLayout::separated ? EpilogueKind::separated : EpilogueKind::interleaved;
}

GemmParams gemm_params(const MoeCall& call, GemmKind which) {
  const ExpertsData& experts = *call.problem.experts;
  const bool first = which == GemmKind::gate_up;
  const bool quantized = experts.fp8_inputs();
  const WeightData& weight = first ? experts.gate_up : experts.down;
  const EpilogueKind epilogue = epilogue_kind(experts, which);
  const TokenRows scratch{call.region<uint16_t>(quantized ? Region::inputs : Region::intermediate),
                          weight.columns};
  return {.weight = weight,
          .scales = BlockScales::of(weight),
          .order = {weight.rows, epilogue == EpilogueKind::separated},
          .sorted = SortedSlots::of(call),
          .row_tiles = 0,
          .stages = 0,
          .top_k = call.problem.top_k,
          .inputs = first && !quantized ? call.x : scratch,
          .inputs_by_token = first && !quantizes_by_slot(experts),
          .input_scales = quantized ? quantized_scales(call, which) : nullptr,
          .epilogue = epilogue,
          .input_gates = first && call.problem.gate_input ? call.choices.gates : Array2d{},
          .bias = first ? experts.gate_up_bias : experts.down_bias,
          .activation = FastActivation(experts.activation),
          .out = call.region<void>(first ? Region::intermediate : Region::slot_outputs),
          .out_columns = first ? experts.intermediate : experts.hidden,
          .fp32_out = first && quantized};
}

template <class Config>
void launch_tiles(const MoeCall& call, GemmParams gemm) {
  gemm.row_tiles = ceil_div(gemm.weight.rows, Config::rows);
  gemm.stages = Config::shape.stages(Config::Decoder::bits, call.device);
  const int64_t items = int64_t{max_slot_tiles(call.problem, Config::shape.tile_shape())} * gemm.row_tiles;
  const size_t shared_bytes = Config::shape.shared_bytes(Config::Decoder::bits, call.device);
  launch<gemm_kernel<Config>>("launching the portable kernel",
                              {grid_blocks(items), Config::threads, shared_bytes, call.stream, Start::early},
                              gemm);
}

template <class Decoder, bool Transposed>
void launch_with(const MoeCall& call, const GemmParams& gemm) {
  if (is_narrow(call.problem)) return launch_tiles<Config<Decoder, true, Transposed>>(call, gemm);
  launch_tiles<Config<Decoder, false, Transposed>>(call, gemm);
}

}  // namespace

void launch_gemm(const MoeCall& call, GemmKind which) {
  const GemmParams gemm = gemm_params(call, which);
  with_portable_decoder(gemm.weight, call.problem.dtype, [&]<class Decoder>(Decoder) {
    if constexpr (Decoder::scaling == Scaling::none) {
      if (gemm.weight.column_stride != 1) return launch_with<Decoder, true>(call, gemm);
    }
    launch_with<Decoder, false>(call, gemm);
  });
}

void run_moe(const MoeCall& call) {
  const bool scalar = why_scalar(call.problem) != nullptr;
  launch_sort(call, scalar ? scalar_tile : work_tile_shape(call.problem).tile_shape());
  for (const GemmKind which : {GemmKind::gate_up, GemmKind::down}) {
    if (scalar) {
      launch_scalar_gemm(call, which);
      continue;
    }
    if (call.problem.experts->fp8_inputs()) launch_quantize(call, which);
    launch_gemm(call, which);
  }
  launch_combine(call);
}

}  // namespace turnout::gpu::portable
