// MoE decode: both GEMMs in one persistent launch, for a few slots per expert.
//
// Tile: 16 weight rows, the mma's A operand, by up to 8 slots. Each block gets an equal range of them.
// Warp roles: 12 consumers split a tile's K and hold their inputs in registers; 4 epilogue warps add their
//   partials; 1 or 2 producers load weights and scales; 1 schedules.
// Shared memory: six stages of 24 KiB of weights, with scales and partials: up to 216 KiB, one block per SM.
// Bound: memory bandwidth. Each weight is read once.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/sm90/decode/combine.cuh"
#include "gpu/moe/sm90/decode/epilogue.cuh"
#include "gpu/moe/sm90/decode/mainloop.cuh"
#include "gpu/moe/sm90/decode/producer.cuh"
#include "gpu/moe/sm90/decode/scheduler.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::decode {
namespace {

template <class Decoder>
__global__ void __launch_bounds__(Config<Decoder>::warps* warp_size, 1)
    decode_kernel(const __grid_constant__ Params params) {
  using C = Config<Decoder>;
  auto& shared = tile_storage<SharedStorage<Decoder>>();
  if (threadIdx.x == 0) {
    shared.queue.initialize(C::warps - 1);
    shared.pipeline.initialize(1 + (C::has_scales ? warp_size : 0), consumer_warps * warp_size,
                               epilogue_warps * warp_size);
    fence_barrier_init();
  }
  if (threadIdx.x < (params.has_shared_expert<Decoder>() ? 4 : 2))
    prefetch_tensor_map(params.gemms[threadIdx.x].map);
  __syncthreads();
  const int warp = warp_index();
  if (warp < consumer_warps) {
    // A shared expert's first work tile comes before its inputs.
    if (params.has_shared_expert<Decoder>()) griddepcontrol_wait();
    // Counted from the end, so that those with short or no slices share SM sub-partitions with the producers.
    run_mainloop<Decoder>(params, shared, consumer_warps - 1 - warp);
    run_combine<Decoder>(params, shared.ranges[lane_index()], warp);
  } else if (warp < C::first_producer) {
    if (warp == C::first_producer - 1 && params.single_token() && !params.has_shared_expert<Decoder>())
      prefetch_first_stages<Decoder>(params);
    run_epilogue<Decoder>(params, shared, warp - consumer_warps);
  } else if (warp == C::scheduler_warp) {
    run_scheduler(params, shared);
  } else if (warp == C::weight_warp) {
    load_weights(params, shared);
    // The next kernel's blocks can then take the SMs as these end.
    griddepcontrol_launch_dependents();
  } else if constexpr (Int4Groups<Decoder>) {
    load_groups(params, shared);
  } else if constexpr (Decoder::staged_scales) {
    load_scales(params, shared);
  } else if constexpr (Decoder::direct_scales) {
    prefetch_scales(params, shared);
  }
}

template <class Decoder>
void launch_decode(const Params& params, Stream stream) {
  launch<decode_kernel<Decoder>>("launching the decode kernel",
                                 {params.blocks.value(), Config<Decoder>::warps * warp_size,
                                  sizeof(SharedStorage<Decoder>), stream, Start::early},
                                 params);
}

Gemm make_gemm(const WeightData& weight, GateLayout layout, const Array2d& bias, TokenRows in, TokenRows out,
               bool lanes_own) {
  const bool separated = layout == GateLayout::separated;
  const int row_step = separated ? 1 : 2;
  const int half_step = separated ? weight.rows / 2 : 1;
  const SplitK split_k = SplitK::of(weight);
  const ByteRows& values = weight.values;
  const int pitch = lanes_own ? plain_pitch(weight) : slice_bytes;
  const std::array<int64_t, 4> sizes{weight.row_bytes(), weight.rows / 2, 2, weight.experts};
  const std::array strides{values.row_stride * row_step, values.row_stride * half_step, values.expert_stride};
  const std::array box{pitch, split_k.group_tiles * half_rows, 2};
  Gemm gemm{lanes_own ? plain_tensor_map(values.data, sizes, strides, box)
                      : swizzled_tensor_map(values.data, sizes, strides, box),
            weight,
            BlockScales::of(weight),
            Biases(bias),
            in,
            out,
            layout != GateLayout::none,
            row_step,
            half_step,
            split_k,
            FastDivmod(split_k.group_tiles),
            FastDivmod(weight.rows / tile_rows / split_k.group_tiles),
            l2_reuse_groups(weight),
            pitch,
            lanes_own ? scale_run_bytes(weight) : 0};
  for (unsigned slice = 0; slice < consumer_warps; ++slice)
    gemm.slice_places[slice] = {slice / split_k.splits, slice % split_k.splits};
  return gemm;
}

/// Its rows follow the slots' in both polled regions.
void add_shared_expert(const MoeCall& call, Params& params) {
  const ExpertsData& shared = *call.problem.shared;
  const Gemm& down = params.gemms[down_gemm];
  const TokenRows intermediate{down.in.row(params.slots), 0};
  params.gemms[shared_gemms + gate_up_gemm] = make_gemm(
      shared.gate_up, shared.gate_layout, shared.gate_up_bias, {call.x.data, 0}, intermediate, false);
  params.gemms[shared_gemms + down_gemm] = make_gemm(shared.down, GateLayout::none, shared.down_bias,
                                                     intermediate, {down.out.row(params.slots), 0}, false);
  // The last blocks start only when the router's have left their SMs.
  params.shared_ranges = params.blocks.value() - router_blocks;
  ++params.combine.top_k;
}

}  // namespace

void run(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const std::optional form = input_form(experts);
  const TokenRows inputs =
      form ? TokenRows{call.region<uint16_t>(Region::inputs), form->row_bytes(experts.hidden) / 2} : call.x;
  // In place, a block that starts late would read the result instead of x.
  const bool fused_combine = fuses_combine(problem) && call.out.data != call.x.data;
  const Region last_polled = fused_combine ? Region::slot_outputs : Region::intermediate;
  const std::span polled(call.region<uint8_t>(Region::intermediate),
                         call.region<uint8_t>(last_polled) + call.layout.size(last_polled));
  const int blocks = block_count(problem, call.device);
  const Combine combine = Combine::of(call);
  const int tasks_per_token = ceil_div(combine.row_vectors, warp_size);
  const TokenRows intermediate{reinterpret_cast<uint16_t*>(&polled[owners_bytes(call.device)]),
                               intermediate_stride(experts)};
  const TokenRows slot_outputs{call.region<uint16_t>(Region::slot_outputs), experts.hidden};
  const bool lanes_own = lanes_own_blocks(problem);
  const Gemm gate_up =
      make_gemm(experts.gate_up, experts.gate_layout, experts.gate_up_bias, inputs, intermediate, lanes_own);
  const Gemm down =
      make_gemm(experts.down, GateLayout::none, experts.down_bias, intermediate, slot_outputs, lanes_own);
  Params params{{gate_up, down, gate_up, down},
                SortedSlots::of(call),
                FastActivation(experts.activation),
                problem.gate_input ? call.choices.gates : Array2d{},
                call.region<float>(Region::input_scales),
                experts.down_input_scale,
                problem.top_k,
                problem.slots(),
                FastDivmod(slots_per_row(problem)),
                max_slot_tiles(problem, tile_shape),
                reinterpret_cast<uint32_t*>(polled.data()),
                FastDivmod(blocks),
                combine,
                FastDivmod(tasks_per_token),
                fused_combine ? problem.tokens * tasks_per_token : 0,
                stages_in_flight(experts.gate_up)};
  if (problem.shared != nullptr) add_shared_expert(call, params);
  with_decoder(problem, [&]<class Decoder>(Decoder) {
    if (call.router_product != nullptr) {
      launch_router(call, polled);
      if (call.after_router != nullptr) (*call.after_router)();
    } else {
      launch_sort_and_copy(call, tile_shape, form, polled);
    }
    if constexpr (Decoder::format == Format::int4 || Decoder::format == Format::int4_zeros) {
      if (can_stage_groups(experts.gate_up) && can_stage_groups(experts.down))
        return launch_decode<InGroups<Decoder>>(params, call.stream);
    }
    if constexpr (std::is_base_of_v<Decoder, Mxfp4ByBlocks>) {
      if (lanes_own) return launch_decode<Mxfp4ByBlocks>(params, call.stream);
    }
    constexpr bool widens = Decoder::format == Format::mxfp4 && Decoder::fp8_inputs;
    launch_decode<std::conditional_t<widens, Mxfp4Widened<Decoder::dtype>, Decoder>>(params, call.stream);
  });
  if (!fused_combine) launch_combine(call);
}

}  // namespace turnout::gpu::sm90::decode
