// The launches of a prefill: sort, reorder the inputs if the format needs it, both products, combine.
#include "gpu/portable/steps.h"
#include "gpu/runtime/launch.h"
#include "gpu/sm90/moe/prefill_storage.cuh"
#include "gpu/sm90/tensor_map.h"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
void launch_products(const MoeCall& call, const Arguments& arguments);

namespace {

constexpr int reorder_threads = 256;

struct Reorder {
  TokenRows x;
  uint4* out;
  int row_vectors;
  int64_t all_vectors;
};

/// Copies x in the order of `stored_column`. It needs nothing from the sort, so it runs beside it.
__global__ void __launch_bounds__(reorder_threads) reorder_kernel(const __grid_constant__ Reorder reorder) {
  let_next_kernel_start();
  const int64_t step = int64_t{gridDim.x} * reorder_threads;
  for (int64_t at = int64_t{blockIdx.x} * reorder_threads + threadIdx.x; at < reorder.all_vectors;
       at += step) {
    const int vector = static_cast<int>(at % reorder.row_vectors);
    // Vector c of a block takes pair c of each of the block's four vectors.
    const auto* block =
        reinterpret_cast<const uint32_t*>(reorder.x.row(at / reorder.row_vectors)) + vector / 4 * 16;
    const auto pair = [&](int t) {
      const uint32_t* words = block + 4 * t + vector % 4 / 2;
      return __byte_perm(words[0], words[2], vector % 2 == 0 ? 0x5410 : 0x7632);
    };
    reorder.out[at] = {pair(0), pair(1), pair(2), pair(3)};
  }
  // The products wait for this kernel alone, so it must not end before the sort.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

TokenRows reordered_inputs(const MoeCall& call) {
  const int hidden = call.problem.experts->hidden;
  const Reorder reorder{call.x, call.region<uint4>(Region::inputs), hidden / 8,
                        int64_t{call.problem.tokens} * (hidden / 8)};
  launch<reorder_kernel>("launching the prefill kernel",
                         {grid_blocks(ceil_div(reorder.all_vectors, reorder_threads)), reorder_threads, 0,
                          call.stream, Start::early},
                         reorder);
  return {call.region<uint16_t>(Region::inputs), hidden};
}

Product describe_product(const WeightData& weight, GateLayout layout, int box_bytes) {
  Product product{};
  product.weight = weight;
  product.gated = layout != GateLayout::none;
  product.rows = product.gated ? weight.rows / 2 : weight.rows;
  product.row_step = layout == GateLayout::interleaved ? 2 : 1;
  if (product.gated) product.half_step = layout == GateLayout::interleaved ? 1 : product.rows;
  product.row_tiles = ceil_div(weight.rows, tile_rows);
  const int64_t stride = weight.values.row_stride;
  product.map = swizzled_tensor_map(
      weight.values.data, {weight.row_bytes(), product.rows, product.gated ? 2 : 1, weight.experts},
      {stride * product.row_step, stride * std::max(product.half_step, 1), weight.values.expert_stride},
      {box_bytes, half_rows, 1});
  return product;
}

template <class Decoder>
void run_with(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  Arguments arguments{{describe_product(experts.gate_up, experts.gate_layout, Config<Decoder>::row_bytes),
                       describe_product(experts.down, GateLayout::none, Config<Decoder>::row_bytes)},
                      SortedSlots::of(call),
                      FastActivation(experts.activation),
                      problem.gate_input ? call.choices.gates : Array2d{},
                      problem.top_k};
  auto& [gate_up, down] = arguments.products;
  gate_up.bias = experts.gate_up_bias;
  down.bias = experts.down_bias;
  gate_up.out = down.in = {call.region<uint16_t>(Region::intermediate), experts.intermediate};
  down.out = {call.region<uint16_t>(Region::slot_outputs), experts.hidden};

  launch_sort(call, tile_shape(problem));
  gate_up.in = reorders_inputs(experts.gate_up.format) ? reordered_inputs(call) : call.x;
  launch_products<Decoder>(call, arguments);
  launch_combine(call);
}

}  // namespace

void run(const MoeCall& call) {
  with_decoder(call.problem.experts->down.format, call.problem.dtype,
               [&]<class Decoder>(Decoder) { run_with<Decoder>(call); });
}

}  // namespace turnout::gpu::sm90::prefill
