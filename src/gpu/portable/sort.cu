// A counting sort of slots by expert, with the routing in its first pass.
//
// Each block owns a run of tokens. It counts their slots per expert, learns from all blocks' counts where its
// own begin, and places them. One block does both in one launch; several need two. The order within an expert
// varies from run to run, but no result depends on it: each slot is a column of its own in every product.
#include "gpu/gpu.h"
#include "gpu/portable/router.cuh"
#include "gpu/portable/steps.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int max_threads = sort_warps * warp_size;
static_assert(max_threads >= max_experts, "a thread for each expert");

constexpr int blanked_vectors_a_thread = 4;

struct Sort {
  Router router;
  Choices choices;
  ExpertMap map;
  SortedSlots sorted;
  /// [blocks, local experts]
  int32_t* counts;
  TileShape shape;
  int tokens;
  int top_k;
  int block_tokens;
  /// The blocks after these do the blanking.
  int blocks;
  uint4* blanked;
  int64_t blanked_vectors;
};

/// Calls `body(token)` with each of this block's tokens, a warp at a time.
template <class Body>
__device__ __forceinline__ void for_each_token(const Sort& sort, Body body) {
  const int first = static_cast<int>(blockIdx.x) * sort.block_tokens;
  const int end = min(first + sort.block_tokens, sort.tokens);
  for (int token = first + warp_index(); token < end; token += static_cast<int>(blockDim.x) / warp_size)
    body(token);
}

struct Starts {
  int slot;
  int tile;
};

/// The sums of `own` over the threads before this one.
__device__ Starts sum_before(Starts own) {
  __shared__ Starts warp_totals[sort_warps];
  const Starts sum{sum_up_to_lane(own.slot), sum_up_to_lane(own.tile)};
  const int warp = warp_index();
  if (lane_index() == warp_size - 1) warp_totals[warp] = sum;
  __syncthreads();
  const Starts earlier = lane_index() < warp ? warp_totals[lane_index()] : Starts{0, 0};
  return {sum.slot - own.slot + warp_sum(earlier.slot), sum.tile - own.tile + warp_sum(earlier.tile)};
}

/// Thread e brings expert e's slots: in all, and in the blocks before this one. Leaves this block's first
/// position for each expert in `cursors`. The blocks share the writing of the tiles.
__device__ void cut_tiles(const Sort& sort, int slots, int earlier_slots, int* cursors) {
  const int expert = static_cast<int>(threadIdx.x);
  const int tiles = sort.shape.tiles_for(slots);
  const Starts starts = sum_before({slots, tiles});
  cursors[expert] = starts.slot + earlier_slots;
  if (slots > 0 && slots <= sort.shape.width) {  // the usual case at decode, spared the divisions
    if (blockIdx.x == 0)
      sort.sorted.tiles()[starts.tile] = {starts.slot, slots, static_cast<int16_t>(expert), 0, 1, 0};
  } else {
    for (int index = static_cast<int>(blockIdx.x); index < tiles; index += sort.blocks) {
      sort.sorted.tiles()[starts.tile + index] = sort.shape.tile(expert, starts.slot, slots, index);
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1)
    *sort.sorted.header = {0, starts.tile + tiles, 0, 0, 0, 0};
  __syncthreads();
}

__device__ void place_slot(const Sort& sort, int slot, int expert, int* cursors) {
  const int position = expert >= 0 ? atomicAdd(cursors + expert, 1) : -1;
  sort.sorted.positions[slot] = position;
  if (expert >= 0) sort.sorted.order[position] = slot;
}

__device__ void blank(const Sort& sort) {
  const int64_t step = int64_t{gridDim.x - sort.blocks} * blockDim.x;
  for (int64_t at = (blockIdx.x - sort.blocks) * blockDim.x + threadIdx.x; at < sort.blanked_vectors;
       at += step)
    sort.blanked[at] = {~0U, ~0U, ~0U, ~0U};
}

/// Lane j < top_k gets the local expert of a token's j-th choice, or -1, as the other lanes do.
template <int PerLane>
__device__ __forceinline__ int chosen_expert(const Sort& sort, int token) {
  const int lane = lane_index();
  if constexpr (PerLane > 0) {
    const Choice choice = route_token<PerLane>(sort.router, token);
    if (lane >= sort.top_k) return -1;
    sort.choices.set(token, lane, choice.id, choice.gate);
    return sort.map.local(choice.id);
  } else {
    return lane < sort.top_k ? sort.map.local(sort.choices.id(token, lane)) : -1;
  }
}

/// One token's slots need no sorting: each is a tile.
__device__ void place_lone_token(const Sort& sort, int expert) {
  const int slot = lane_index();
  const uint32_t real = ballot(expert >= 0);
  const int position = expert >= 0 ? __popc(real & ((1U << slot) - 1)) : -1;
  if (slot == 0) *sort.sorted.header = {0, static_cast<int32_t>(__popc(real)), 0, 0, 0, 0};
  if (slot < sort.top_k) sort.sorted.positions[slot] = position;
  if (expert < 0) return;
  sort.sorted.order[position] = slot;
  sort.sorted.tiles()[position] = {position, 1, static_cast<int16_t>(expert), 0, 1, 0};
}

/// Routing among 257 to 512 experts needs the registers of half as many threads.
template <int PerLane>
constexpr int count_threads = PerLane == 16 ? max_threads / 2 : max_threads;

/// `PerLane` is 0 where the ids are given.
template <int PerLane>
__global__ void __launch_bounds__(count_threads<PerLane>) count_kernel(const __grid_constant__ Sort sort) {
  __shared__ int counts[max_experts];
  __shared__ int16_t slot_experts[max_one_block_tokens * max_top_k];
  let_next_kernel_start();
  if (static_cast<int>(blockIdx.x) >= sort.blocks) return blank(sort);
  const bool alone = sort.blocks == 1;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = lane_index();
  const bool lone = sort.tokens == 1;
  if (!lone) {
    counts[thread] = 0;
    __syncthreads();
  }
  for_each_token(sort, [&](int token) TURNOUT_INLINE {
    const int expert = chosen_expert<PerLane>(sort, token);
    if (lone) return place_lone_token(sort, expert);
    if (lane >= sort.top_k) return;
    if (expert >= 0) atomicAdd(counts + expert, 1);
    if (alone) {
      slot_experts[token * sort.top_k + lane] = static_cast<int16_t>(expert);
    } else {
      sort.sorted.positions[token * sort.top_k + lane] = expert;
    }
  });
  if (lone) return;
  __syncthreads();
  if (!alone) {
    if (thread < sort.map.local_count)
      sort.counts[blockIdx.x * sort.map.local_count + thread] = counts[thread];
    return;
  }
  cut_tiles(sort, counts[thread], 0, counts);
  for (int slot = thread; slot < sort.tokens * sort.top_k; slot += static_cast<int>(blockDim.x)) {
    place_slot(sort, slot, slot_experts[slot], counts);
  }
}

__global__ void __launch_bounds__(max_threads) place_kernel(const __grid_constant__ Sort sort) {
  __shared__ int totals[max_experts];
  __shared__ int cursors[max_experts];
  let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  totals[thread] = 0;
  cursors[thread] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  const int experts = max(sort.map.local_count, 1);
  const int readers = max_threads / experts;
  if (thread < readers * sort.map.local_count) {
    int total = 0;
    int earlier = 0;
#pragma unroll 8
    for (int block = thread / experts; block < static_cast<int>(gridDim.x); block += readers) {
      const int count = load_fresh(sort.counts + block * experts + thread % experts);
      total += count;
      earlier += block < static_cast<int>(blockIdx.x) ? count : 0;
    }
    atomicAdd(totals + thread % experts, total);
    atomicAdd(cursors + thread % experts, earlier);
  }
  __syncthreads();
  cut_tiles(sort, totals[thread], cursors[thread], cursors);
  const int first = static_cast<int>(blockIdx.x) * sort.block_tokens;
  const int end = min(first + sort.block_tokens, sort.tokens) * sort.top_k;
  for (int slot = first * sort.top_k + thread; slot < end; slot += max_threads) {
    place_slot(sort, slot, load_fresh(sort.sorted.positions + slot), cursors);
  }
}

}  // namespace

void launch_sort(const MoeCall& call, TileShape shape, std::span<uint8_t> blanked) {
  const MoeProblem& problem = call.problem;
  const bool alone = problem.tokens <= max_one_block_tokens &&
                     (call.router == nullptr ||
                      problem.tokens * std::max(call.router->experts, 4 * warp_size) <= max_one_block_logits);
  const int blocks = alone ? 1 : sort_blocks(problem.tokens);
  const Sort sort{call.router != nullptr ? *call.router : Router{},
                  call.choices,
                  problem.experts->map,
                  SortedSlots::of(call),
                  call.region<int32_t>(Region::counts),
                  shape,
                  problem.tokens,
                  problem.top_k,
                  ceil_div(problem.tokens, blocks),
                  blocks,
                  reinterpret_cast<uint4*>(blanked.data()),
                  static_cast<int64_t>(blanked.size() / sizeof(uint4))};
  const auto count = [&](auto per_lane) {
    // AMD's cards have too few registers to route among more than 256 experts in a block this large.
    constexpr bool routes_apart = wave_size == 64 && decltype(per_lane)::value > 8;
    if constexpr (routes_apart) route(call.route_call());
    constexpr int keys = routes_apart ? 0 : decltype(per_lane)::value;
    const int threads = std::max(std::min(sort.block_tokens * warp_size, count_threads<keys>),
                                 round_up(problem.experts->count, warp_size));
    const auto blanking_blocks =
        static_cast<int>(std::min<int64_t>(ceil_div(sort.blanked_vectors, blanked_vectors_a_thread * threads),
                                           ceil_div(call.device.multiprocessors, 2)));
    launch<count_kernel<keys>>("launching the sort",
                               {blocks + blanking_blocks, threads, 0, call.stream, Start::after_previous},
                               sort);
  };
  if (call.router != nullptr) {
    with_keys_per_lane(std::max(call.router->experts, problem.experts->count), count);
  } else {
    count(std::integral_constant<int, 0>{});
  }
  if (blocks > 1)
    launch<place_kernel>("launching the sort", {blocks, max_threads, 0, call.stream, Start::early}, sort);
}

}  // namespace turnout::gpu
