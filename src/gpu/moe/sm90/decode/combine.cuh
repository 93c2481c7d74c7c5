// A small batch's combine, which the consumers do once the queue has closed. They poll the slot outputs.
#pragma once

#include "gpu/moe/sm90/decode/inputs.cuh"

namespace turnout::gpu::sm90::decode {

/// A shared expert's output is the last of a single token's terms.
template <class Decoder>
__device__ __forceinline__ OwnSlot own_slot(const Params& params, int token) {
  if (params.has_shared_expert<Decoder>() && lane_index() == params.top_k) return {params.slots, 1.0F};
  return params.combine.own_slot(token);
}

template <class Decoder>
__device__ __forceinline__ void combine_task(const Params& params, int task) {
  constexpr int batch = 8;
  const int token = params.tasks_per_token.divide(task);
  const int vector = (task - token * params.tasks_per_token.value()) * warp_size + lane_index();
  const auto load_rows = [](const auto& from, auto& rows) TURNOUT_INLINE {
    const auto load = [&](int i) TURNOUT_INLINE { return load_relaxed<uint4>(from[i]); };
#pragma unroll
    for (int i = 0; i < batch; ++i) rows[i] = from[i] != nullptr ? load(i) : uint4{};
    poll(rows, load);
  };
  params.combine.sum<Decoder::dtype, batch>(own_slot<Decoder>(params, token), token, vector, load_rows);
}

template <class Decoder>
__device__ __forceinline__ void run_combine(const Params& params, RangeSet ranges, int warp) {
  const int blocks = params.blocks.value();
#pragma unroll 1
  for (int range = ranges.pop(); range >= 0; range = ranges.pop()) {
#pragma unroll 1
    for (int task = warp * blocks + range; task < params.combine_tasks; task += consumer_warps * blocks)
      combine_task<Decoder>(params, task);
  }
}

}  // namespace turnout::gpu::sm90::decode
