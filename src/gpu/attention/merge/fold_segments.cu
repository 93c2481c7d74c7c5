// Under `batch_invariant`, folds each query row's stored segments in the order of their keys. A thread takes
// eight values of a row. It uses no shared memory, and latency bounds it.
#include "gpu/attention/merge/fold.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 128;
/// The segments whose loads a thread has in flight.
constexpr int in_flight = 8;

struct FoldParams {
  StreamKSchedule schedule;
  Partials partials;
  AttentionRows out;
  FastDivmod row_vectors;
  FastDivmod heads;
  Array2d sinks;
};

/// The last request that starts at or before `token`, if any does.
__device__ Request request_near(const StreamKSchedule& schedule, int token) {
  if (schedule.sparse) return schedule.request_at(token);
  int index = 0;
  for (int end = schedule.request_count; end - index > 1;) {
    const int middle = (index + end) / 2;
    const bool started = schedule.requests.query_starts[middle] <= token;
    index = started ? middle : index;
    end = started ? end : middle;
  }
  return schedule.request_count > 0 ? schedule.request_at(index) : Request{};
}

template <DType Type>
__global__ void __launch_bounds__(threads) fold_kernel(const __grid_constant__ FoldParams params) {
  griddepcontrol_launch_dependents();
  const StreamKSchedule& schedule = params.schedule;
  const int index = static_cast<int>(blockIdx.x) * threads + thread_index();
  const int row = params.row_vectors.divide(index);
  const int vector = index - row * params.row_vectors.value();
  const int token = params.heads.divide(row);
  if (token >= schedule.tokens) return;
  const int head = row - token * params.heads.value();
  const int kv_head = schedule.gqa_group.divide(head);
  const Request request = request_near(schedule, token);
  const int query = token - request.first_token;
  const bool is_padding = query < 0 || query >= request.queries;
  const int own_row = (query - kv_head) * schedule.gqa_group.value() + head;
  const KeyRange keys = is_padding ? KeyRange{} : schedule.keys_of(request, own_row, own_row + 1);
  // Segment 0, and then those from `skipped + 1` on.
  const int skipped = schedule.grid.after(0, keys.begin) - 1;
  const int count = is_padding ? 0 : max(schedule.grid.count_below(keys.end) - skipped, 1);
  griddepcontrol_wait();

  Fp32x8 values;
  float lse = -INFINITY;
  for (int first = 0; first < count; first += in_flight) {
    float lses[in_flight];
    uint4 codes[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int segment = first + i == 0 ? 0 : first + i + skipped;
      const bool exists = first + i < count;
      const int partial =
          exists ? schedule.spread_row({request.first_token, own_row, 1, kv_head}, segment) : 0;
      const auto* from = reinterpret_cast<const uint4*>(params.partials.row(partial, 0)) + vector;
      lses[i] = exists ? load_cache_global(&params.partials.lse(partial, 0)) : -INFINITY;
      codes[i] = exists ? load_cache_global(from) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i >= count) break;
      const FoldWeights weights = FoldWeights::of(lse, lses[i]);
      weights.fold<Type>(values, codes[i]);
      lse = weights.lse;
    }
  }
  store_vector(params.out.values.row(token, head), vector, values.packed(Type, 1),
               params.partials.transposed);
  if (vector == 0 && params.out.lse != nullptr)
    params.out.lse_of(token, head) = is_padding ? params.sinks.at_or(0, head, -INFINITY) : lse * ln_2;
}

}  // namespace

void launch_fold_segments(const AttentionCall& call, const StreamKSchedule& schedule,
                          const Partials& partials) {
  const AttentionProblem& problem = call.problem;
  const int row_vectors = problem.value_dim / 8;
  const FoldParams params{schedule,  partials, call.out, FastDivmod(row_vectors), FastDivmod(problem.heads),
                          call.sinks};
  const Launch shape{ceil_div(problem.tokens * problem.heads * row_vectors, threads), threads, 0, call.stream,
                     Start::early};
  with_dtype(problem.dtype, [&](auto type) {
    launch<fold_kernel<type.value>>("launching the fold of stored segments", shape, params);
  });
}

}  // namespace turnout::gpu
