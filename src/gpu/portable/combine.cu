// The sum of each token's slots. A thread owns eight channels of one token; memory bounds it.
#include "gpu/common/pairs.cuh"
#include "gpu/portable/steps.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 128;
constexpr int vector_channels = 8;
constexpr int line_vectors = 8;

struct Combine {
  const uint4* slot_outputs;
  const int32_t* positions;
  Array2d gates;
  TokenRows out;
  int top_k;
  int row_vectors;
  int row_blocks;
  int64_t all_blocks;
  bool discards;
};

/// The call before may have left its own gates in L1, at the same addresses.
__device__ float fresh_gate(const Array2d& gates, int token, int choice) {
  const int64_t at = gates.index(token, choice);
  return float_of(gates.dtype == DType::fp32 ? load_fresh(static_cast<const uint32_t*>(gates.data) + at)
                                             : load_fresh(static_cast<const uint16_t*>(gates.data) + at),
                  gates.dtype);
}

/// `Batch` slots are in flight at once.
template <DType Type, int Batch>
__device__ void combine_vector(const Combine& combine, int token, int vector) {
  const int lane = lane_index();
  int own_position = -1;
  float own_gate = 1.0F;
  if (lane < combine.top_k) {
    own_position = load_fresh(combine.positions + token * combine.top_k + lane);
    if (combine.gates.data != nullptr) own_gate = fresh_gate(combine.gates, token, lane);
  }
  if (own_position < 0) own_gate = 0;
  wait_for_previous_kernel();
  const bool inside = vector < combine.row_vectors;
  float2 sums[4] = {};
  for (int first = 0; first < combine.top_k; first += Batch) {
    uint4 rows[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int64_t position = shuffle(own_position, first + i);
      rows[i] = position >= 0 && inside
                    ? load_once(combine.slot_outputs + position * combine.row_vectors + vector)
                    : uint4{};
    }
    sync_wave();  // or the compiler saves registers by waiting for each load before the next
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float gate = shuffle(own_gate, first + i);
      const uint32_t pairs[4] = {rows[i].x, rows[i].y, rows[i].z, rows[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 values = Pair<Type>::unpack(pairs[j]);
        sums[j] = {fmaf(gate, values.x, sums[j].x), fmaf(gate, values.y, sums[j].y)};
      }
    }
  }
  const auto packed = [&](int j) { return Pair<Type>::pack(sums[j].x, sums[j].y); };
  if (inside)
    reinterpret_cast<uint4*>(combine.out.row(token))[vector] = {packed(0), packed(1), packed(2), packed(3)};
  if (!combine.discards) return;
  sync_wave();
  // The eight lanes that read a line of each slot take a slot each.
  for (int first = 0; first < combine.top_k; first += line_vectors) {
    const int64_t position = shuffle(own_position, first + lane % line_vectors);
    if (position >= 0 && inside)
      discard_line(combine.slot_outputs + position * combine.row_vectors + vector - lane % line_vectors);
  }
}

template <DType Type, int Batch>
__global__ void __launch_bounds__(threads, 4) combine_kernel(const __grid_constant__ Combine combine) {
  for (int64_t block = blockIdx.x; block < combine.all_blocks; block += gridDim.x) {
    combine_vector<Type, Batch>(combine, static_cast<int>(block / combine.row_blocks),
                                static_cast<int>(block % combine.row_blocks * threads + threadIdx.x));
  }
}

}  // namespace

void launch_combine(const MoeCall& call) {
  const MoeProblem& problem = call.problem;
  const int row_vectors = problem.experts->hidden / vector_channels;
  const int row_blocks = ceil_div(row_vectors, threads);
  const Combine combine{call.region<uint4>(Region::slot_outputs),
                        SortedSlots::of(call).positions,
                        problem.gate_input ? Array2d{} : call.choices.gates,
                        call.out,
                        problem.top_k,
                        row_vectors,
                        row_blocks,
                        int64_t{problem.tokens} * row_blocks,
                        discards_slot_outputs(call)};
  const Launch shape{grid_blocks(combine.all_blocks), threads, 0, call.stream, Start::early};
  with_dtype(problem.dtype, [&](auto type) {
    if (problem.top_k <= 4)
      return launch<combine_kernel<type.value, 4>>("launching the combine", shape, combine);
    launch<combine_kernel<type.value, 8>>("launching the combine", shape, combine);
  });
}

}  // namespace turnout::gpu
