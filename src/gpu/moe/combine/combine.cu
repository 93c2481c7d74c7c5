// The combine in a launch of its own. A block sums 1,024 channels of one token, and memory bounds it.
#include "gpu/moe/combine/combine.cuh"
#include "gpu/moe/combine/plan.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 128;
constexpr int line_vectors = 8;

struct CombineParams {
  Combine combine;
  int row_blocks;
  int64_t all_blocks;
  bool discards;
};

/// `Batch` slots are in flight at once.
template <DType Type, int Batch>
__device__ void combine_vector(const CombineParams& call, int token, int vector) {
  const Combine& combine = call.combine;
  const OwnSlot own = combine.own_slot(token);
  griddepcontrol_wait();
  combine.sum<Type, Batch>(own, token, vector, [](const auto& from, auto& rows) TURNOUT_INLINE {
#pragma unroll
    for (int i = 0; i < Batch; ++i) rows[i] = from[i] != nullptr ? load_streaming(from[i]) : uint4{};
    sync_wave();  // or the compiler saves registers by waiting for each load before the next
  });
  if (!call.discards) return;
  sync_wave();
  // The eight lanes that read a line of each slot take a slot each.
  const int lane_in_line = lane_index() % line_vectors;
  for (int first = 0; first < combine.top_k; first += line_vectors) {
    if (const uint4* line = combine.vector_of(own, first + lane_in_line, vector - lane_in_line))
      discard_line(line);
  }
}

template <DType Type, int Batch>
__global__ void __launch_bounds__(threads, 4) combine_kernel(const __grid_constant__ CombineParams call) {
  griddepcontrol_launch_dependents();
  for (int64_t block = blockIdx.x; block < call.all_blocks; block += gridDim.x) {
    combine_vector<Type, Batch>(call, static_cast<int>(block / call.row_blocks),
                                static_cast<int>(block % call.row_blocks * threads + threadIdx.x));
  }
}

}  // namespace

void launch_combine(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const Combine combine = Combine::of(call);
  const int row_blocks = ceil_div(combine.row_vectors, threads);
  const CombineParams params{combine, row_blocks, int64_t{problem.tokens} * row_blocks,
                             discards_slot_outputs(call)};
  const Launch shape{grid_blocks(params.all_blocks), threads, 0, call.stream, Start::early};
  with_dtype(problem.dtype, [&](auto type) {
    if (problem.top_k <= 4)
      return launch<combine_kernel<type.value, 4>>("launching the combine", shape, params);
    launch<combine_kernel<type.value, 8>>("launching the combine", shape, params);
  });
}

}  // namespace turnout::gpu
