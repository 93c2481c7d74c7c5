// The trailing combine. It sums each token as soon as down has finished its slots.
//
// Tile: a block takes a few tokens, and a warp 256 channels of one token at a time.
// Bound: on the few SMs that it has beside the GEMMs, instructions and an SM's bandwidth.
//
// It waits only for the GEMMs' blocks, which have all started before it can. They never wait for it.
#include "gpu/moe/sm90/prefill/trailing_combine.h"

#include "gpu/moe/combine/combine.cuh"
#include "gpu/moe/combine/plan.h"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/memory_order.cuh"
#include "gpu/runtime/fast_divmod.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::prefill {
namespace {

constexpr int order_threads = 1024;

struct OrderParams {
  SortedSlots sorted;
  CombineTask* tasks;
  int tokens;
  int top_k;
  /// There is a bucket for each thread.
  FastDivmod bucket_positions;
};

/// Sorts the tokens by their highest position, which is the order in which down finishes them. Each block
/// sorts its own, a token for each thread, and the blocks' results are interleaved.
__global__ void __launch_bounds__(order_threads, 2) order_kernel(const __grid_constant__ OrderParams call) {
  __shared__ int counts[order_threads];
  __shared__ int slot_tiles[order_threads];
  __shared__ int warp_totals[order_threads / warp_size];
  const int thread = thread_index();
  const int warp = warp_index();
  const auto block = static_cast<int>(blockIdx.x);
  const auto blocks = static_cast<int>(gridDim.x);
  counts[thread] = 0;
  slot_tiles[thread] = 0;
  // Acquiring drops from L1 what an earlier call may have left there.
  const int tiles = load_acquire(&call.sorted.header->count);
  const int token = block * (call.tokens / blocks) + min(block, call.tokens % blocks) + thread;
  const bool has_token = thread * blocks + block < call.tokens;
  int highest = 0;
#pragma unroll 8
  for (int choice = 0; choice < (has_token ? call.top_k : 0); ++choice)
    highest = max(highest, call.sorted.positions[token * call.top_k + choice]);
  __syncthreads();
  for (int index = thread; index < tiles; index += order_threads) {
    const SlotTile tile = call.sorted.tiles()[index];
    const int last = call.bucket_positions.divide(tile.first + tile.count - 1);
    // A tile group's work tiles are interleaved, so they all count.
    for (int bucket = call.bucket_positions.divide(tile.first); bucket <= last; ++bucket)
      atomicMax(slot_tiles + bucket, index - tile.index_in_group + tile.group_size);
  }
  const int bucket = call.bucket_positions.divide(highest);
  const int in_bucket = has_token ? atomicAdd(counts + bucket, 1) : 0;
  __syncthreads();
  const int count = counts[thread];
  const int end = warp_inclusive_sum(count);
  if (lane_index() == warp_size - 1) warp_totals[warp] = end;
  __syncthreads();
  counts[thread] = end - count + warp_sum(lane_index() < warp ? warp_totals[lane_index()] : 0);
  __syncthreads();
  if (has_token) call.tasks[(counts[bucket] + in_bucket) * blocks + block] = {token, slot_tiles[bucket]};
  __syncthreads();
  if (thread > 0) return;
  __threadfence();
  griddepcontrol_launch_dependents();
  // Here and below, one block waits so that the launch ends after those before it.
  if (block == blocks - 1) griddepcontrol_wait();
}

constexpr int threads = 256;
constexpr int line_vectors = 8;
/// An item is one row tile of one token. On an H100, 16 are as fast, and 64 slower.
constexpr int block_items = 32;
static_assert(block_items <= warp_size, "a lane for each of a block's tokens");
static_assert(tile_rows == warp_size * Combine::vector_channels, "a warp sums one row tile of down");

struct TrailingParams {
  Combine combine;
  TrailingCombineRegion region;
  int tokens;
  int gemm_blocks;
  /// The work tiles that a slot tile makes in down.
  int work_tiles;
  /// A block has a thread for each slot of its tokens, with `top_k` rounded up to whole batches.
  int block_tokens;
  FastDivmod token_slots;
  int token_batches;
  uint32_t row_bytes;
  /// Of down.
  FastDivmod row_tiles;
  bool discards;
};

/// `Batch` slots are in flight at once. Their positions and gates come from shared memory, which takes half
/// the instructions that `combine_kernel` does.
template <DType Type, int Batch>
__global__ void __launch_bounds__(threads, Batch == 8 ? 4 : 5)
    trailing_kernel(const __grid_constant__ TrailingParams call) {
  __shared__ struct alignas(16) {
    int positions[Batch];
    float gates[Batch];
  } batches[threads / Batch];
  __shared__ uint4* out_rows[warp_size];
  griddepcontrol_launch_dependents();
  const Combine& combine = call.combine;
  const int thread = thread_index();
  const int lane = lane_index();
  const int token_slots = call.token_slots.value();
  const int first_task = static_cast<int>(blockIdx.x) * call.block_tokens;
  const int tasks = min(call.block_tokens, call.tokens - first_task);
  const int2 task =
      load_cache_global(reinterpret_cast<const int2*>(call.region.tasks + first_task + min(lane, tasks - 1)));
  const int own_task = call.token_slots.divide(thread);
  const OwnSlot own = combine.own_slot(shuffle(task.x, own_task), thread - own_task * token_slots);
  const int needed = static_cast<int>(warp_max(task.y)) * call.work_tiles;
  for (int block = thread; block < call.gemm_blocks; block += threads) {
    while (load_acquire(call.region.watermarks + block) < needed) __nanosleep(500);
  }
  batches[thread / Batch].positions[thread % Batch] = own.position;
  batches[thread / Batch].gates[thread % Batch] = own.gate;
  if (thread < warp_size) out_rows[thread] = reinterpret_cast<uint4*>(combine.out.row(task.x));
  __syncthreads();

#pragma unroll 1
  for (int item = warp_index(); item < tasks * call.row_tiles.value(); item += threads / warp_size) {
    const int index = call.row_tiles.divide(item);
    const int vector = (item - index * call.row_tiles.value()) * warp_size + lane;
    const uint4* column = combine.slot_outputs + min(vector, combine.row_vectors - 1);
    const int first_batch = index * call.token_batches;
    float2 acc[4] = {};
    int at = first_batch;
#pragma unroll 1
    do {
      const auto& batch = batches[at];
      int positions[Batch];
      int signs = 0;
#pragma unroll
      for (int i = 0; i < Batch; ++i) signs |= positions[i] = batch.positions[i];
      uint4 rows[Batch];
      const auto load = [&](int i) {
        return load_streaming(reinterpret_cast<const uint4*>(mad_wide(column, positions[i], call.row_bytes)));
      };
      if (signs >= 0) {
#pragma unroll
        for (int i = 0; i < Batch; ++i) rows[i] = load(i);
      } else {
#pragma unroll
        for (int i = 0; i < Batch; ++i) rows[i] = positions[i] >= 0 ? load(i) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) Combine::add<Type>(batch.gates[i], rows[i], acc);
    } while (Batch == 8 && ++at < first_batch + call.token_batches);
    if (vector < combine.row_vectors) out_rows[index][vector] = Combine::rounded<Type>(acc);
    if (!call.discards) continue;
    sync_wave();
    // The eight lanes that read a line of each slot take a slot each.
    const int in_line = lane % line_vectors;
    at = first_batch;
#pragma unroll 1
    do {
      const int position = batches[at].positions[in_line % Batch];
      if (position >= 0 && in_line < Batch && vector < combine.row_vectors)
        discard_line(mad_wide(column - in_line, position, call.row_bytes));
    } while (Batch == 8 && ++at < first_batch + call.token_batches);
  }
  if (blockIdx.x == gridDim.x - 1) griddepcontrol_wait();
}

}  // namespace

void launch_trailing_combine(const MoeCall& call, int work_tiles) {
  const MoeProblem& problem = call.problem;
  const SortedSlots sorted = SortedSlots::of(call);
  const auto region = TrailingCombineRegion::of(call);
  launch<order_kernel>("launching the combine",
                       {ceil_div(problem.tokens, order_threads), order_threads, 0, call.stream, Start::early},
                       OrderParams{sorted, region.tasks, problem.tokens, problem.top_k,
                                   FastDivmod(ceil_div(problem.slots(), order_threads))});

  const int token_slots = round_up(problem.top_k, problem.top_k <= 4 ? 4 : 8);
  const int row_tiles = ceil_div(problem.experts->hidden, tile_rows);
  const int block_tokens = std::min(ceil_div(block_items, row_tiles), threads / token_slots);
  const TrailingParams params{Combine::of(call),
                              region,
                              problem.tokens,
                              call.device.multiprocessors,
                              work_tiles,
                              block_tokens,
                              FastDivmod(token_slots),
                              ceil_div(token_slots, 8),
                              2U * problem.experts->hidden,
                              FastDivmod(row_tiles),
                              discards_slot_outputs(call)};
  const Launch shape{ceil_div(problem.tokens, block_tokens), threads, 0, call.stream, Start::early};
  with_dtype(problem.dtype, [&](auto type) {
    if (token_slots == 4)
      return launch<trailing_kernel<type.value, 4>>("launching the combine", shape, params);
    launch<trailing_kernel<type.value, 8>>("launching the combine", shape, params);
  });
}

}  // namespace turnout::gpu::sm90::prefill
