// The sort in one launch, which also routes a small batch. Extra blocks run a back end's fused work: small
// tasks that would otherwise need a launch of their own.
//
// `FusedWork` has:
// - `count()`, the number of tasks, and `run(index)`, which one warp calls for each and for a few past them;
// - `reads_choices()`, which says whether they must wait for the routing.
#pragma once

#include "base/calls/moe.h"
#include "gpu/moe/sort/steps.cuh"
#include "gpu/route/router.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {

template <class FusedWork>
struct SortParams {
  Sort sort;
  Router router;
  FusedWork fused_work;
  /// The previous launch has already waited for all that the fused work reads.
  bool fused_work_is_ready;

  /// Returns false in the sort's blocks, once their inputs are ready. The other blocks run the fused work.
  [[nodiscard]] __device__ __forceinline__ bool runs_fused_work() const {
    const int block = static_cast<int>(blockIdx.x) - sort.blocks;
    if (block < 0 || !fused_work_is_ready) griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (__builtin_expect(block < 0, 1)) return false;
    fused_work.run(block * static_cast<int>(blockDim.x / warp_size) + warp_index());
    return true;
  }

  /// Lane j < top_k gets a token's j-th choice, and the others an id of -1. `PerLane` is 0 where ids are
  /// given.
  template <int PerLane>
  [[nodiscard]] __device__ __forceinline__ int chosen_expert(int token) const {
    const int lane = lane_index();
    if constexpr (PerLane > 0) {
      const Choice choice = route_token<PerLane>(router, token);
      if (lane >= router.top_k) return -1;
      sort.choices.set(token, lane, choice.id, choice.gate);
      return sort.map.local(choice.id);
    } else {
      return lane < sort.top_k.value() ? sort.map.local(sort.choices.id(token, lane)) : -1;
    }
  }
};

/// A block is one warp.
template <int PerLane, class FusedWork>
__global__ void __launch_bounds__(warp_size)
    single_token_kernel(const __grid_constant__ SortParams<FusedWork> call) {
  if (call.runs_fused_work()) return;
  place_single_token(call.sort, call.template chosen_expert<PerLane>(0));
}

/// The sort's blocks can route with this many keys in each lane, but then need the registers of half as many
/// threads.
inline constexpr int max_sort_keys = wave_size == 64 ? 8 : 16;
template <int PerLane>
inline constexpr int routing_threads = PerLane == max_sort_keys ? sort_threads / 2 : sort_threads;

/// One block routes and sorts. A warp routes one token at a time.
template <int PerLane, class FusedWork>
__global__ void __launch_bounds__(routing_threads<PerLane>)
    route_and_sort_kernel(const __grid_constant__ SortParams<FusedWork> call) {
  __shared__ int counts[max_experts];
  __shared__ int16_t slot_experts[max_one_block_tokens * max_top_k];
  const Sort& sort = call.sort;
  if (call.runs_fused_work()) return;
  counts[thread_index()] = 0;
  __syncthreads();
  const int top_k = sort.top_k.value();
  for (int token = warp_index(); token * top_k < sort.slots;
       token += static_cast<int>(blockDim.x) / warp_size) {
    const int expert = call.template chosen_expert<PerLane>(token);
    if (expert >= 0) atomicAdd(counts + expert, 1);
    if (lane_index() < top_k) slot_experts[token * top_k + lane_index()] = static_cast<int16_t>(expert);
  }
  __syncthreads();
  make_tiles(sort, counts[thread_index()], 0, counts);
  for (int slot = thread_index(); slot < sort.slots; slot += static_cast<int>(blockDim.x))
    place_slot(sort, slot, slot_experts[slot], counts);
}

/// Every block counts all the slots for itself, which saves a launch.
template <class FusedWork>
__global__ void __launch_bounds__(sort_threads, sm_threads / sort_threads)
    sort_kernel(const __grid_constant__ SortParams<FusedWork> call) {
  __shared__ int earlier[max_experts];
  __shared__ int others[max_experts];
  const Sort& sort = call.sort;
  if (call.runs_fused_work()) return;
  const int thread = thread_index();
  earlier[thread] = 0;
  others[thread] = 0;
  __syncthreads();
  sort.for_each_slot<4>(0, sort.slots, [&](int slot, int expert) TURNOUT_INLINE {
    if (expert >= 0) atomicAdd((slot < sort.first_slot() ? earlier : others) + expert, 1);
  });
  __syncthreads();
  make_tiles(sort, earlier[thread] + others[thread], earlier[thread], earlier);
  place_own_slots(sort, earlier);
}

/// As `launch_sort`, for a batch of any size. Its time grows with the slots, however many SMs there are.
template <class FusedWork>
void launch_sort_fused(const MoeCall& call, TileShape shape, const FusedWork& fused_work) {
  const MoeProblem& problem = call.problem;
  const Router router = call.router != nullptr ? *call.router : Router{};
  const int experts = std::max(router.experts, problem.experts->count);
  const bool routes = call.router != nullptr && !fused_work.reads_choices() &&
                      experts <= max_sort_keys * warp_size && problem.tokens <= max_one_block_tokens &&
                      problem.tokens * experts <= max_one_block_logits;
  const bool routes_separately = call.router != nullptr && !routes;
  if (routes_separately) route(call.route_call());

  const auto start = [&]<auto Kernel>(int blocks, int threads) {
    const int fused_blocks = ceil_div(fused_work.count(), threads / warp_size);
    launch<Kernel>("launching the sort", {blocks + fused_blocks, threads, 0, call.stream, Start::early},
                   SortParams<FusedWork>{Sort(call, shape, blocks), router, fused_work,
                                         routes_separately && !fused_work.reads_choices()});
  };
  const auto threads_for = [&](int wanted, int limit) {
    return round_up(std::max(std::min(wanted, limit), problem.experts->count), warp_size);
  };
  if (routes) {
    // The same `PerLane` as in `route`, since a softmax's bits depend on it.
    with_keys_per_lane(router.experts, [&](auto per_lane) {
      constexpr int keys = std::min(decltype(per_lane)::value, max_sort_keys);
      if (problem.tokens == 1)
        return start.template operator()<single_token_kernel<keys, FusedWork>>(1, warp_size);
      start.template operator()<route_and_sort_kernel<keys, FusedWork>>(
          1, threads_for(problem.tokens * warp_size, routing_threads<keys>));
    });
  } else if (problem.tokens == 1) {
    start.template operator()<single_token_kernel<0, FusedWork>>(1, warp_size);
  } else {
    const int threads = threads_for(std::max(problem.slots() / 4, 4 * warp_size), sort_threads);
    start.template operator()<sort_kernel<FusedWork>>(
        std::min(ceil_div(problem.slots(), threads), max_recounting_blocks), threads);
  }
}

}  // namespace turnout::gpu
