// Merges the partial results of split tiles. Each attention block whose range starts inside a tile has four
// blocks here, which take a slice of that tile's outputs, so the work is even however the splits fall. A
// thread merges vectors of eight values; where a tile has many splits, several lanes take one vector. It uses
// no shared memory, and latency bounds it.
#include "gpu/attention/merge/partials.h"
#include "gpu/dequant/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 128;
constexpr int blocks_per_task = 4;
/// On AMD's cards, more than one would leave too few registers.
constexpr int resident_blocks = wave_size == 64 ? 1 : blocks_per_task;
constexpr int vector_values = 8;
/// The loads of partial results that a thread has in flight.
constexpr int in_flight = 12;

struct MergeParams {
  StreamKSchedule schedule;
  Partials partials;
  AttentionRows out;
  FastDivmod row_vectors;
  int heads;
  Array2d sinks;

  [[nodiscard]] __device__ int vectors_of(const MergeTask& task) const {
    return (task.rows.count << partials.head_bits) * row_vectors.value();
  }
};

struct Accumulator {
  float max_lse = lowest_score;
  float exp_sum = 0;
  float values[vector_values] = {};

  __device__ void raise_max(float to) {
    const float factor = fast_exp2(max_lse - to);
    max_lse = to;
    exp_sum *= factor;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  template <DType Type>
  __device__ void add(float lse, uint4 vector) {
    const float factor = fast_exp2(lse - max_lse);
    const uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
    exp_sum += factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Pair<Type>::unpack(pairs[i]);
      values[2 * i] = fmaf(factor, pair.x, values[2 * i]);
      values[2 * i + 1] = fmaf(factor, pair.y, values[2 * i + 1]);
    }
  }

  /// Merges the lanes that are a multiple of `apart` away.
  __device__ void merge_lanes(int apart) {
    float to = max_lse;
    for (int distance = apart; distance < warp_size; distance *= 2) to = fmaxf(to, shuffle_xor(to, distance));
    raise_max(to);
    for (int distance = apart; distance < warp_size; distance *= 2) {
      exp_sum += shuffle_xor(exp_sum, distance);
#pragma unroll
      for (float& value : values) value += shuffle_xor(value, distance);
    }
  }
};

/// One vector of every `step`-th split from `first` on.
template <int Count>
struct Loads {
  float lses[Count];
  uint4 vectors[Count];

  __device__ void load(const MergeParams& params, const MergeTask& task, int vector, int first, int step) {
    const Partials& partials = params.partials;
    const int row = params.row_vectors.divide(vector);
    const int splits = vector < params.vectors_of(task) ? task.splits : 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int split = first + i * step;
      const int partial =
          2 * (task.first_block + split * params.schedule.blocks_per_group) + (i == 0 && split == 0 ? 1 : 0);
      const int first_row = partials.index_of(partial, 0, 0);
      const auto* from =
          reinterpret_cast<const uint4*>(partials.values) + (first_row * params.row_vectors.value() + vector);
      lses[i] = split < splits ? load_cache_global(partials.lses + (first_row + row)) : -INFINITY;
      vectors[i] = split < splits ? load_cache_global(from) : uint4{};
    }
  }

  template <DType Type>
  __device__ void add_to(Accumulator& acc) const {
    float max_lse = acc.max_lse;
#pragma unroll
    for (const float lse : lses) max_lse = fmaxf(max_lse, lse);
    acc.raise_max(max_lse);
#pragma unroll
    for (int i = 0; i < Count; ++i) acc.add<Type>(lses[i], vectors[i]);
  }
};

template <DType Type>
__device__ void store(const MergeParams& params, TileRows rows, int vector, const Accumulator& acc) {
  const int head_row = params.row_vectors.divide(vector);
  const int column = vector - head_row * params.row_vectors.value();
  const int row = head_row >> params.partials.head_bits;
  if (row >= rows.count) return;
  rows.kv_head += head_row - (row << params.partials.head_bits);
  const QueryRow at(params.schedule, rows, row);
  const int token = rows.first_token + at.query;
  const int head = at.head;
  const float inverse = acc.exp_sum == 0 ? 0 : fast_reciprocal(acc.exp_sum);
  const auto pair = [&](int i) {
    return Pair<Type>::pack(acc.values[2 * i] * inverse, acc.values[2 * i + 1] * inverse);
  };
  store_vector(params.out.values.row(token, head), column, uint4{pair(0), pair(1), pair(2), pair(3)},
               params.partials.transposed);
  if (column == 0 && params.out.lse != nullptr)
    params.out.lse_of(token, head) = (acc.max_lse + log2f(acc.exp_sum)) * ln_2;
}

__device__ void clear_tokens(const MergeParams& params, int first, int end) {
  const int row_vectors = params.row_vectors.value();
  for (int token = first + static_cast<int>(blockIdx.x); token < end; token += static_cast<int>(gridDim.x)) {
    for (int vector = static_cast<int>(threadIdx.x); vector < params.heads * row_vectors; vector += threads) {
      const int head = params.row_vectors.divide(vector);
      reinterpret_cast<uint4*>(params.out.values.row(token, head))[vector - head * row_vectors] = {};
      if (vector == head * row_vectors && params.out.lse != nullptr)
        params.out.lse_of(token, head) =
            params.sinks.data != nullptr ? float_of(params.sinks, 0, head) : -INFINITY;
    }
  }
}

__device__ void clear_padding_tokens(const MergeParams& params) {
  const StreamKSchedule& schedule = params.schedule;
  if (schedule.sparse) return;
  const bool any = schedule.request_count > 0;
  const int first = any ? clamped(schedule.requests.query_starts[0], 0, schedule.tokens) : 0;
  const int end =
      any ? clamped(schedule.requests.query_starts[schedule.request_count], first, schedule.tokens) : 0;
  clear_tokens(params, 0, first);
  clear_tokens(params, end, schedule.tokens);
}

/// This warp's index among those that merge one tile.
struct Slice {
  int index;
  int count;
};

template <DType Type, int Splits, int AtOnce>
__device__ void merge_few_splits(const MergeParams& params, const MergeTask& task, Slice slice) {
  const int vectors = params.vectors_of(task);
  const int step = slice.count * warp_size;
  for (int first = slice.index * warp_size + lane_index(); first < vectors; first += AtOnce * step) {
    Loads<Splits> loads[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) loads[i].load(params, task, first + i * step, 0, 1);
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      Accumulator acc;
      loads[i].template add_to<Type>(acc);
      store<Type>(params, task.rows, first + i * step, acc);
    }
  }
}

template <DType Type>
__device__ void merge_many_splits(const MergeParams& params, const MergeTask& task, Slice slice) {
  const int vectors = params.vectors_of(task);
  // Each of a vector's lanes reads a different cache line, and an SM requests only one every other cycle.
  const int max_lanes = vectors > 2048 ? 4 : 8;
  int lanes = 1;
  int warp_vectors = warp_size;
  for (; lanes < max_lanes && lanes * in_flight < task.splits; lanes *= 2) warp_vectors /= 2;
  const int sublane = lane_index() * lanes / warp_size;
  for (int first = slice.index * warp_vectors; first < vectors; first += slice.count * warp_vectors) {
    const int vector = first + lane_index() - sublane * warp_vectors;
    Accumulator acc;
    for (int split = sublane; split < task.splits; split += in_flight * lanes) {
      Loads<in_flight> loads;
      loads.load(params, task, vector, split, lanes);
      loads.add_to<Type>(acc);
    }
    acc.merge_lanes(warp_vectors);
    if (sublane == 0) store<Type>(params, task.rows, vector, acc);
  }
}

template <DType Type>
__global__ void __launch_bounds__(threads, resident_blocks)
    merge_kernel(const __grid_constant__ MergeParams params) {
  griddepcontrol_launch_dependents();
  const int block = static_cast<int>(blockIdx.x / blocks_per_task);
  const MergeTask task = params.partials.merge_tasks[block];
  clear_padding_tokens(params);
  const int blocks = (task.splits - 1) * blocks_per_task;
  const Slice slice{
      warp_index() * blocks +
          ((block - task.first_block) / params.schedule.blocks_per_group - 1) * blocks_per_task +
          static_cast<int>(blockIdx.x % blocks_per_task),
      threads / warp_size * blocks};
  const bool one_vector_each = params.vectors_of(task) <= slice.count * warp_size;
  // Later work on the stream waits only for this kernel, so one block always waits for attention's.
  if (task.rows.count == 0 && blockIdx.x > 0) return;
  griddepcontrol_wait();

  if (task.rows.count == 0) return;
  if (one_vector_each && task.splits <= 5) {
    merge_few_splits<Type, 5, 1>(params, task, slice);
  } else if (task.splits <= 3) {
    merge_few_splits<Type, 3, in_flight / 3>(params, task, slice);
  } else {
    merge_many_splits<Type>(params, task, slice);
  }
}

}  // namespace

void launch_merge_partials(const AttentionCall& call, const StreamKSchedule& schedule,
                           const Partials& partials) {
  if (schedule.spread_segments > 0) return launch_fold_segments(call, schedule, partials);
  const MergeParams params{schedule,           partials,
                           call.out,           FastDivmod(call.problem.value_dim / vector_values),
                           call.problem.heads, call.sinks};

  const Launch shape{schedule.blocks() * blocks_per_task, threads, 0, call.stream, Start::early};
  with_dtype(call.problem.dtype, [&](auto type) {
    launch<merge_kernel<type.value>>("launching the merge of partial results", shape, params);
  });
}

}  // namespace turnout::gpu
