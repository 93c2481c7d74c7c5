// Decode: few slots an expert, so memory bounds it, and serves each weight once. One launch runs both
// products.
//
// An SM has one block, and each block an equal stretch of the row tiles. A tile is 16 rows, the mma's A
// operand, by up to 8 slots. Twelve warps split its columns, and keep their inputs in registers; four more
// add up their shares. One warp deals out jobs, and two fill a ring of six stages (up to 216 KB). They run on
// into down's weights while the intermediate is still being finished. At the end, the twelve combine a
// small batch's slots.
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/sm90/decode/combine.cuh"
#include "gpu/moe/sm90/decode/epilogue.cuh"
#include "gpu/moe/sm90/decode/mainloop.cuh"
#include "gpu/moe/sm90/decode/producer.cuh"
#include "gpu/moe/sm90/decode/scheduler.cuh"
#include "gpu/moe/sm90/prelude.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::decode {
namespace {

template <class Decoder>
struct Config {
  static constexpr bool scaled = Decoder::scaling != Scaling::none;
  static constexpr int first_loader = warps + finisher_warps;
  static constexpr int value_warp = first_loader + (scaled ? 1 : 0);
  static constexpr int dealer_warp = value_warp + 1;
  static constexpr int all_warps = dealer_warp + 1;
};

template <class Decoder>
__global__ void __launch_bounds__(Config<Decoder>::all_warps* warp_size, 1)
    decode_kernel(const __grid_constant__ Arguments arguments) {
  using C = Config<Decoder>;
  auto& shared = tile_storage<SharedStorage<Decoder>>();
  if (threadIdx.x == 0) {
    shared.jobs.initialize(C::all_warps - 1);
    for (int stage = 0; stage < stages; ++stage) {
      shared.loaded[stage].initialize(1 + (C::scaled ? warp_size : 0));
      shared.multiplied[stage].initialize(warps * warp_size);
      shared.finished[stage].initialize(finisher_warps * warp_size);
    }
    fence_barrier_init();
  }
  if (threadIdx.x < 2) prefetch_tensor_map(arguments.products[threadIdx.x].map);
  __syncthreads();
  const int warp = warp_index();
  if (warp < warps) {
    // Counted from the end, so that those with short or no slices share their schedulers with the loaders.
    multiply_slices<Decoder>(arguments, shared, warps - 1 - warp);
    combine_pieces<Decoder::dtype>(arguments, shared.stretches[lane_index()], warp);
  } else if (warp < C::first_loader) {
    if (warp == C::first_loader - 1 && arguments.lone_token()) prefetch_first_job<Decoder>(arguments);
    finish_tiles<Decoder>(arguments, shared, warp - warps);
  } else if (warp == C::dealer_warp) {
    deal_jobs(arguments, shared);
  } else if (warp == C::value_warp) {
    load_values(arguments, shared);
  } else if constexpr (Decoder::staged_scales) {
    load_scales(arguments, shared);
  } else if constexpr (Decoder::direct_scales) {
    prefetch_scales(arguments, shared);
  }
}

Gemm describe_product(const WeightData& weight, GateLayout layout, const Array2d& bias, TokenRows in,
                      TokenRows out) {
  const bool separated = layout == GateLayout::separated;
  const int row_step = separated ? 1 : 2;
  const int half_step = separated ? weight.rows / 2 : 1;
  const Split split = Split::of(weight);
  const ByteRows& values = weight.values;
  return {
      swizzled_tensor_map(values.data, {weight.row_bytes(), weight.rows / 2, 2, weight.experts},
                          {values.row_stride * row_step, values.row_stride * half_step, values.expert_stride},
                          {slice_bytes, split.side_by_side * half_rows, 2}),
      weight,
      BlockScales::of(weight),
      Biases(bias),
      in,
      out,
      layout != GateLayout::none,
      row_step,
      half_step,
      split,
      FastDivmod(split.side_by_side),
      FastDivmod(weight.rows / tile_rows / split.side_by_side),
      shared_groups(weight)};
}

}  // namespace

void run(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const TokenRows inputs =
      experts.fp8_inputs() ? TokenRows{call.region<uint16_t>(Region::inputs), experts.hidden / 2} : call.x;
  // In place, a block that starts late would read the result for x.
  const bool combines = combines_itself(problem) && call.out.data != call.x.data;
  const Region last_blanked = combines ? Region::slot_outputs : Region::intermediate;
  const std::span blanked(call.region<uint8_t>(Region::intermediate),
                          call.region<uint8_t>(last_blanked) + call.layout.size(last_blanked));
  const int blocks = block_count(problem, call.device);
  const Combine combine = Combine::of(call);
  const int row_pieces = ceil_div(combine.row_vectors, warp_size);
  const TokenRows intermediate{reinterpret_cast<uint16_t*>(&blanked[block_words_bytes(call.device)]),
                               intermediate_stride(experts)};
  const TokenRows slot_outputs{call.region<uint16_t>(Region::slot_outputs), experts.hidden};
  const Arguments arguments{
      {describe_product(experts.gate_up, experts.gate_layout, experts.gate_up_bias, inputs, intermediate),
       describe_product(experts.down, GateLayout::none, experts.down_bias, intermediate, slot_outputs)},
      SortedSlots::of(call),
      FastActivation(experts.activation),
      problem.gate_input ? call.choices.gates : Array2d{},
      call.region<float>(Region::input_scales),
      experts.down_input_scale,
      problem.top_k,
      problem.slots(),
      FastDivmod(row_slots(problem)),
      max_slot_tiles(problem, tile_shape),
      reinterpret_cast<uint32_t*>(blanked.data()),
      FastDivmod(blocks),
      combine,
      FastDivmod(row_pieces),
      combines ? problem.tokens * row_pieces : 0};
  with_decoder(problem, [&]<class Decoder>(Decoder) {
    launch_decode_prelude(call, input_order(Decoder::bits, true), blanked);
    launch<decode_kernel<Decoder>>("launching the decode kernel",
                                   {blocks, Config<Decoder>::all_warps * warp_size,
                                    sizeof(SharedStorage<Decoder>), call.stream, Start::early},
                                   arguments);
  });
  if (!combines) launch_combine(call);
}

}  // namespace turnout::gpu::sm90::decode
