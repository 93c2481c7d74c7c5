// Either product of the portable MoE kernel, on the tensor cores.
//
// Weights are the rows of the matrix tile, decoded in registers, and slots its columns. A narrow job is 64
// rows by 8 slots in four waves, and memory bounds it; a wide one is 256 rows by 128 slots in eight waves,
// and the reading of shared memory does. Every wave copies, multiplies and finishes. The stages take 9 to 50
// KB each, and there are as many as the device has room for.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/portable/epilogue.cuh"
#include "gpu/moe/portable/formats.cuh"
#include "gpu/moe/portable/loader.cuh"
#include "gpu/moe/portable/mainloop.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

/// The tiles of a band take turns, so that they find their expert's rows in L2.
__device__ Job job_at(const ProductCall& call, int64_t item, int rows) {
  const int index = static_cast<int>(item / call.row_tiles);
  const int row_tile = static_cast<int>(item - int64_t{index} * call.row_tiles);
  const SlotTile tile = call.sorted.tiles()[index];
  if (tile.group_size == 1) return {tile, row_tile * rows};
  const int within = tile.index_in_group * call.row_tiles + row_tile;
  return {call.sorted.tiles()[index - tile.index_in_group + within % tile.group_size],
          within / tile.group_size * rows};
}

template <class Config>
__device__ __forceinline__ void run_job(const ProductCall& call, const Job& job) {
  auto& shared = shared_storage<typename Config::SharedStorage>();
  Multiplier<Config> multiplier(call, job);
  if (thread_index() < Config::slots) {
    shared.input_offsets[thread_index()] =
        input_row(call, job.tile.first + min(thread_index(), job.tile.count - 1)) * call.inputs.stride;
  }
  __syncthreads();
  StageLoader<Config> loader(call, job, shared.input_offsets);
  typename Config::Sums sums = {};
  const bool has_rows = job.first_row + wave_index() * Config::wave_rows < call.weight.rows;
  const int ahead = has_cp_async ? call.stages - 1 : 1;
  // Where a block is alone on its multiprocessor, half its waves copy while the other half keep the tensor
  // cores busy.
  const bool copies_late = Config::resident == 1 && ahead > 1 && wave_index() >= Config::waves / 2;
  int filled = 0;
  for (int column = -ahead * Config::columns; column < call.weight.columns; column += Config::columns) {
    if (column >= 0) {
      cp_async_wait(ahead - 1);
      __syncthreads();
    }
    const int next_column = column + ahead * Config::columns;
    const auto copy = [&, to = filled]() TURNOUT_INLINE {
      if (next_column < call.weight.columns) loader.start(next_column, shared.stage(to));
      cp_async_commit();
    };
    const bool multiplies = column >= 0 && has_rows;
    // The stage after the one being filled is the oldest.
    if (has_cp_async) filled = filled == ahead ? 0 : filled + 1;
    if (multiplies) multiplier.begin_stage(column);
    if (!copies_late) copy();
    if (multiplies) multiplier.add(shared.stage(filled), column, sums);
    if (copies_late) copy();
    if (!has_cp_async && next_column < call.weight.columns) {
      __syncthreads();
      loader.land();
    }
  }
  const Finisher<Config> finisher(call, job);
  __syncthreads();
  finisher.finish(sums, shared.spill(wave_index()));
}

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::resident)
    product_kernel(const __grid_constant__ ProductCall call) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int64_t items = int64_t{call.sorted.header->count} * call.row_tiles;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x)
    run_job<Config>(call, job_at(call, item, Config::rows));
}

Ending ending_of(const ExpertsData& experts, Gemm which) {
  if (which == Gemm::down) return Ending::slot_output;
  if (!experts.gated()) return Ending::ungated;
  return experts.gate_layout == GateLayout::separated ? Ending::separated : Ending::interleaved;
}

ProductCall product_call(const MoeCall& call, Gemm which) {
  const ExpertsData& experts = *call.problem.experts;
  const bool first = which == Gemm::gate_up;
  const bool rounded = experts.fp8_inputs();
  const WeightData& weight = first ? experts.gate_up : experts.down;
  const Ending ending = ending_of(experts, which);
  const TokenRows scratch{call.region<uint16_t>(rounded ? Region::inputs : Region::intermediate),
                          weight.columns};
  return {.weight = weight,
          .scales = BlockScales::of(weight),
          .order = {weight.rows, ending == Ending::separated},
          .sorted = SortedSlots::of(call),
          .row_tiles = 0,
          .stages = 0,
          .top_k = call.problem.top_k,
          .inputs = first && !rounded ? call.x : scratch,
          .inputs_by_token = first && !rounds_by_slot(experts),
          .input_scales = rounded ? rounded_scales(call, which) : nullptr,
          .ending = ending,
          .input_gates = first && call.problem.gate_input ? call.choices.gates : Array2d{},
          .bias = first ? experts.gate_up_bias : experts.down_bias,
          .activation = FastActivation(experts.activation),
          .out = call.region<void>(first ? Region::intermediate : Region::slot_outputs),
          .out_columns = first ? experts.intermediate : experts.hidden,
          .fp32_out = first && rounded};
}

template <class Config>
void launch_jobs(const MoeCall& call, ProductCall product) {
  product.row_tiles = ceil_div(product.weight.rows, Config::rows);
  product.stages = Config::shape.stages(Config::Format::bits, call.device);
  const int64_t items = int64_t{max_slot_tiles(call.problem, Config::shape.tile_shape())} * product.row_tiles;
  const size_t shared_bytes = Config::shape.shared_bytes(Config::Format::bits, call.device);
  launch<product_kernel<Config>>(
      "launching the portable kernel",
      {grid_blocks(items), Config::threads, shared_bytes, call.stream, Start::early}, product);
}

}  // namespace

void launch_product(const MoeCall& call, Gemm which) {
  const ProductCall product = product_call(call, which);
  formats::with_format(product.weight, call.problem.dtype, [&]<class Format>(Format) {
    if (is_narrow(call.problem)) return launch_jobs<Config<Format, true>>(call, product);
    launch_jobs<Config<Format, false>>(call, product);
  });
}

void run_moe(const MoeCall& call) {
  const bool scalar = why_scalar(call.problem) != nullptr;
  launch_sort(call, scalar ? scalar_tile : job_shape(call.problem).tile_shape());
  for (const Gemm which : {Gemm::gate_up, Gemm::down}) {
    if (scalar) {
      launch_scalar_product(call, which);
      continue;
    }
    if (call.problem.experts->fp8_inputs()) launch_rounding(call, which);
    launch_product(call, which);
  }
  launch_combine(call);
}

}  // namespace turnout::gpu::portable
