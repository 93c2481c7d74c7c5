// A prefill's launches: the sort, both GEMMs (kernel.cuh), and the combine.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/sm90/prefill/storage.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::prefill {
namespace {

template <class Decoder>
Gemm make_gemm(const MoeCall& call, const WeightData& weight, GateLayout layout, const Array2d& bias) {
  using C = Config<Decoder>;
  Gemm gemm{};
  gemm.weight = weight;
  gemm.block_scales = BlockScales::of(weight);
  gemm.biases = Biases(bias);
  gemm.gated = layout != GateLayout::none;
  gemm.rows = gemm.gated ? weight.rows / 2 : weight.rows;
  gemm.row_step = layout == GateLayout::interleaved ? 2 : 1;
  gemm.half_step = half_rows;
  if (gemm.gated) gemm.half_step = layout == GateLayout::interleaved ? 1 : gemm.rows;
  gemm.tile_step = layout == GateLayout::separated ? half_rows : tile_rows;
  gemm.row_tiles = ceil_div(weight.rows, tile_rows);
  gemm.k_iters = ceil_div(weight.columns, C::columns);
  gemm.from_both_ends = !Decoder::direct_scales && weight.row_bytes() % 256 != 0;
  gemm.evict_first = (weight.row_bytes() | weight.values.row_stride) % 256 == 0;
  gemm.blockwise_scales = has_blockwise_scales(weight, layout);
  const int64_t stride = weight.values.row_stride;
  const int box_halves = C::slot_major && gemm.gated ? 2 : 1;
  const auto map_with = [&](int box_bytes) {
    return swizzled_tensor_map(weight.values.data,
                               {weight.row_bytes(), gemm.rows, gemm.gated ? 2 : 1, weight.experts},
                               {stride * gemm.row_step, stride * gemm.half_step, weight.values.expert_stride},
                               {box_bytes, half_rows / box_halves, box_halves});
  };
  gemm.map = map_with(C::row_bytes);
  if constexpr (C::has_long_stages) gemm.long_map = map_with(Config<Long<Decoder>>::row_bytes);

  // Scheduling takes several trips to L2, which is as long as two or three stages last. So a work tile is a
  // few short row tiles, as far as that leaves every block several work tiles.
  constexpr int stages_per_work = 8;
  constexpr int work_per_block = 4;
  const int64_t tiles = int64_t{max_slot_tiles(call.problem, tile_shape(call.problem))} * gemm.row_tiles;
  gemm.tiles_per_work = static_cast<int>(std::clamp<int64_t>(
      tiles / work_per_block / call.device.multiprocessors, 1, ceil_div(stages_per_work, gemm.k_iters)));
  gemm.work_tiles = FastDivmod(ceil_div(gemm.row_tiles, gemm.tiles_per_work));
  return gemm;
}

/// The guess of one slot tile per expert holds from two slots per expert to half a tile. On an H100 two
/// stages take qwen3-30b from 415 us to 410 at 128 tokens, and more gain nothing.
int prefetched_stages(const MoeProblem& problem) {
  const int slots_per_expert = problem.slots() / problem.experts->map.global_count;
  return slots_per_expert >= 2 && slots_per_expert <= tile_shape(problem).width / 2 ? 2 : 0;
}

bool is_plain_silu(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  const ActivationData& activation = experts.activation;
  return activation.kind == Activation::silu && activation.alpha == 1 && std::isinf(activation.limit) &&
         experts.gate_layout != GateLayout::none && experts.gate_up_bias.data == nullptr &&
         !problem.gate_input;
}

template <class Decoder>
void run_with(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  Params params{{make_gemm<Decoder>(call, experts.gate_up, experts.gate_layout, experts.gate_up_bias),
                 make_gemm<Decoder>(call, experts.down, GateLayout::none, experts.down_bias)},
                SortedSlots::of(call),
                FastActivation(experts.activation),
                problem.gate_input ? call.choices.gates : Array2d{},
                problem.top_k,
                FastDivmod(slots_per_row(problem)),
                prefetched_stages(problem),
                discards_slot_outputs(call),
                cluster_size(problem, call.device),
                is_plain_silu(problem)};
  auto& [gate_up, down] = params.gemms;
  // Far more outputs than L2 holds are written back sooner, and more cheaply, if the weights crowd them out.
  constexpr int64_t max_cached_output_bytes = int64_t{128} << 20;
  if (int64_t{2} * problem.slots() * experts.hidden > max_cached_output_bytes) down.evict_first = false;

  const auto rows_in = [&](Region values, Region scales, int columns, const Array2d& static_scales) {
    return Rows{call.region<uint8_t>(values), input_form(experts).row_bytes(columns),
                call.region<float>(scales), ceil_div(columns, fp8_input_group), static_scales};
  };
  gate_up.in = rows_in(Region::inputs, Region::input_scales, experts.hidden, experts.gate_up_input_scale);
  gate_up.out = down.in = rows_in(Region::intermediate, Region::intermediate_scales, experts.intermediate,
                                  experts.down_input_scale);
  down.out = {call.region<uint8_t>(Region::slot_outputs), int64_t{2} * experts.hidden};
  if (Config<Decoder>::has_output_stages) {
    const int64_t stride = down.out.row_bytes;
    params.output_map = swizzled_tensor_map(down.out.data, {stride, problem.slots(), 1, 1},
                                            {stride, stride, stride}, {panel_bytes, output_stage_slots, 1});
  }

  const TileShape of_block = tile_shape(problem);
  const TileShape shape{of_block.width * params.cluster, of_block.step * params.cluster};
  if (copies_inputs(problem)) {
    // The copy hides a one-launch sort of any size, if a token has some 256 channels for each of its slots.
    launch_sort_and_copy(call, shape, input_form(experts));
  } else {
    gate_up.in = {reinterpret_cast<uint8_t*>(call.x.data), 2 * call.x.stride};
    launch_sort(call, shape);
  }
  const bool trails = combine_trails(problem);
  if (trails) {
    params.watermarks = TrailingCombineRegion::of(call).watermarks;
    params.handover = Handover::of(problem, call.device, params.cluster);
  }
  launch_kernel<Decoder>(call, params);
  if (trails) return launch_trailing_combine(call, down.work_tiles.value());
  launch_combine(call);
}

}  // namespace

void run(const MoeCall& call) {
  with_decoder(call.problem, [&]<class Decoder>(Decoder) {
    if constexpr (std::is_base_of_v<Decoder, Mxfp4InLongStages>) {
      if (prefers_long_stages(call.problem)) return run_with<Mxfp4InLongStages>(call);
    }
    if constexpr (std::is_base_of_v<Decoder, Fp8SlotMajor<Decoder::dtype>>) {
      if (is_slot_major(call.problem)) return run_with<Fp8SlotMajor<Decoder::dtype>>(call);
    }
    // int4 takes long to compile, so one kernel serves weights with zero points and without.
    using WithZeros = FormatDecoder<Format::int4_zeros, Decoder::dtype>;
    run_with<std::conditional_t<Decoder::format == Format::int4, WithZeros, Decoder>>(call);
  });
}

}  // namespace turnout::gpu::sm90::prefill
