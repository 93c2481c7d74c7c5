// The launches of a prefill: its prelude, both products, combine.
#include "gpu/moe/combine/plan.h"

#include "gpu/moe/sm90/prefill/storage.cuh"
#include "gpu/moe/sm90/prelude.h"
#include "gpu/runtime/tensor_map.h"
#include "turnout/error.h"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
void launch_products(const MoeCall& call, const Arguments& arguments);

namespace {

template <class Decoder>
Gemm describe_product(const WeightData& weight, GateLayout layout, const Array2d& bias) {
  using C = Config<Decoder>;
  Gemm product{};
  product.weight = weight;
  product.block_scales = BlockScales::of(weight);
  product.gated = layout != GateLayout::none;
  product.rows = product.gated ? weight.rows / 2 : weight.rows;
  product.row_step = layout == GateLayout::interleaved ? 2 : 1;
  product.half_step = half_rows;
  if (product.gated) product.half_step = layout == GateLayout::interleaved ? 1 : product.rows;
  product.tile_step = layout == GateLayout::separated ? half_rows : tile_rows;
  product.row_tiles = ceil_div(weight.rows, tile_rows);
  product.biases = Biases(bias);
  product.steps = ceil_div(weight.columns, C::columns);
  product.from_both_ends = Decoder::scaling != Scaling::promoted && weight.row_bytes() % 256 != 0;

  // Evict-first lines are gone before a later stage could read the rest of them.
  product.passes_through = C::row_bytes == 128 && (weight.row_bytes() | weight.values.row_stride) % 256 == 0;
  product.coarse_scales = product.block_scales.covers_k_tile && layout != GateLayout::interleaved &&
                          (weight.block_rows >= weight.rows ||
                           (weight.block_rows % half_rows == 0 && product.half_step % half_rows == 0));
  const int64_t stride = weight.values.row_stride;
  product.map = swizzled_tensor_map(
      weight.values.data, {weight.row_bytes(), product.rows, product.gated ? 2 : 1, weight.experts},
      {stride * product.row_step, stride * product.half_step, weight.values.expert_stride},
      {C::row_bytes, half_rows, 1});
  return product;
}

/// A claim takes several trips to L2, which is as long as two or three stages last. So a job takes a few
/// short row tiles, as far as that leaves every block many jobs.
void size_jobs(const MoeCall& call, Gemm& product) {
  constexpr int stages_in_a_job = 8;
  constexpr int jobs_a_block = 4;
  const int64_t tiles = int64_t{max_slot_tiles(call.problem, tile_shape(call.problem))} * product.row_tiles;
  product.job_tiles = static_cast<int>(std::clamp<int64_t>(tiles / jobs_a_block / call.device.multiprocessors,
                                                           1, ceil_div(stages_in_a_job, product.steps)));
  product.jobs = FastDivmod(ceil_div(product.row_tiles, product.job_tiles));
}

/// The guess holds from two slots an expert to half a tile. On an H100 two stages take qwen3-30b from 415 us
/// to 410 at 128 tokens, and more gain nothing.
int guessed_stages(const MoeProblem& problem) {
  const int slots_an_expert = problem.slots() / problem.experts->map.global_count;
  return slots_an_expert >= 2 && slots_an_expert <= tile_shape(problem).width / 2 ? 2 : 0;
}

template <class Decoder>
void run_with(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  Arguments arguments{{describe_product<Decoder>(experts.gate_up, experts.gate_layout, experts.gate_up_bias),
                       describe_product<Decoder>(experts.down, GateLayout::none, experts.down_bias)},
                      SortedSlots::of(call),
                      FastActivation(experts.activation),
                      problem.gate_input ? call.choices.gates : Array2d{},
                      problem.top_k,
                      FastDivmod(row_slots(problem)),
                      guessed_stages(problem),
                      discards_slot_outputs(call)};
  for (Gemm& product : arguments.products) size_jobs(call, product);
  auto& [gate_up, down] = arguments.products;
  // Far more outputs than L2 holds are written back sooner, and more cheaply, if the weights crowd them out.
  constexpr int64_t most_spared_bytes = int64_t{128} << 20;
  if (int64_t{2} * problem.slots() * experts.hidden > most_spared_bytes) down.passes_through = false;

  const auto rows_in = [&](Region values, Region scales, int columns, const Array2d& static_scales) {
    return Rows{call.region<uint8_t>(values), int64_t{columns} * Config<Decoder>::input_bytes,
                call.region<float>(scales), ceil_div(columns, fp8_input_group), static_scales};
  };
  gate_up.in = rows_in(Region::inputs, Region::input_scales, experts.hidden, experts.gate_up_input_scale);
  gate_up.out = down.in = rows_in(Region::intermediate, Region::intermediate_scales, experts.intermediate,
                                  experts.down_input_scale);
  down.out = {call.region<uint8_t>(Region::slot_outputs), int64_t{2} * experts.hidden};

  if (tile_shape(problem).width != Config<Decoder>::width)
    throw Error(Error::Kind::device, "prefill's plan and its kernel disagree on the tile, which is a bug.");
  if (Decoder::bits == 16) gate_up.in = {reinterpret_cast<uint8_t*>(call.x.data), 2 * call.x.stride};
  launch_prefill_prelude(call, Config<Decoder>::order);
  launch_products<Decoder>(call, arguments);
  launch_combine(call);
}

}  // namespace

void run(const MoeCall& call) {
  with_decoder(call.problem, [&]<class Decoder>(Decoder) { run_with<Decoder>(call); });
}

}  // namespace turnout::gpu::sm90::prefill
