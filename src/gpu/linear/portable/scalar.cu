// `linear` for any weight. A warp takes one row by up to eight tokens, and decodes one value at a time.
#include "gpu/linear/output.cuh"
#include "gpu/linear/portable/plan.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

constexpr int warps = 4;
constexpr int tile_tokens = 8;

struct Params {
  WeightData weight;
  HeadRows x;
  LinearOutput out;
  DType dtype;
  int tokens;
  int64_t tasks;
};

__global__ void __launch_bounds__(warps* warp_size)
    scalar_linear_kernel(const __grid_constant__ Params params) {
  const WeightData& weight = params.weight;
  griddepcontrol_wait();
  for (int64_t task = int64_t{blockIdx.x} * warps + warp_index(); task < params.tasks;
       task += int64_t{gridDim.x} * warps) {
    const auto row = static_cast<int>(task % weight.rows);
    const auto matrix = static_cast<int>(task / weight.rows % weight.experts);
    const auto first = static_cast<int>(task / weight.rows / weight.experts) * tile_tokens;
    float sums[tile_tokens] = {};
    for (int column = lane_index(); column < weight.columns; column += warp_size) {
      const auto value = weight.value<float>(matrix, row, column);
#pragma unroll
      for (int i = 0; i < tile_tokens; ++i) {
        const uint8_t* x = params.x.row(min(first + i, params.tokens - 1), matrix);
        sums[i] = fmaf(value, float_of(reinterpret_cast<const uint16_t*>(x)[column], params.dtype), sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < tile_tokens; ++i) {
      const float sum = warp_sum(sums[i]);
      if (lane_index() == 0 && first + i < params.tokens)
        store_output(params.out, params.out.index(first + i, matrix, row), sum,
                     bias_bits(params.out, first + i, row));
    }
  }
}

}  // namespace

void run_scalar_linear(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const int64_t tasks = int64_t{weight.rows} * weight.experts * ceil_div(problem.tokens, tile_tokens);
  launch<scalar_linear_kernel>(
      "launching the scalar linear kernel",
      {grid_blocks(ceil_div(tasks, warps)), warps * warp_size, 0, call.stream, Start::early},
      Params{weight, call.x, call.out, problem.dtype, problem.tokens, tasks});
}

}  // namespace turnout::gpu::portable
