// The sort with no fused work. A large batch takes two launches: blocks count their own slots, and then
// learn from all blocks' counts where those go.
#include "gpu/moe/sort/launch.cuh"

namespace turnout::gpu {
namespace {

struct NoFusedWork {
  static int count() { return 0; }
  static bool reads_choices() { return false; }
  static __device__ void run(int /*index*/) {}
};

struct LargeSort {
  Sort sort;
  /// [blocks, local experts]
  int32_t* counts;
};

__global__ void __launch_bounds__(sort_threads) count_kernel(const __grid_constant__ LargeSort call) {
  __shared__ int counts[max_experts];
  const Sort& sort = call.sort;
  const int thread = thread_index();
  counts[thread] = 0;
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  sort.for_each_slot<4>(sort.first_slot(), sort.end_slot(), [&](int /*slot*/, int expert) TURNOUT_INLINE {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  __syncthreads();
  if (thread < sort.map.local_count) call.counts[blockIdx.x * sort.map.local_count + thread] = counts[thread];
}

__global__ void __launch_bounds__(sort_threads) place_kernel(const __grid_constant__ LargeSort call) {
  __shared__ int totals[max_experts];
  __shared__ int cursors[max_experts];
  const Sort& sort = call.sort;
  griddepcontrol_launch_dependents();
  const int thread = thread_index();
  totals[thread] = 0;
  cursors[thread] = 0;
  __syncthreads();
  griddepcontrol_wait();
  const int experts = max(sort.map.local_count, 1);
  const int readers = sort_threads / experts;
  if (thread < readers * sort.map.local_count) {
    int total = 0;
    int earlier = 0;
#pragma unroll 8
    for (int block = thread / experts; block < sort.blocks; block += readers) {
      const int count = load_cache_global(call.counts + block * experts + thread % experts);
      total += count;
      earlier += block < static_cast<int>(blockIdx.x) ? count : 0;
    }
    atomicAdd(totals + thread % experts, total);
    atomicAdd(cursors + thread % experts, earlier);
  }
  __syncthreads();
  make_tiles(sort, totals[thread], cursors[thread], cursors);
  place_own_slots(sort, cursors);
}

}  // namespace

void launch_sort(const MoeCall& call, TileShape shape) {
  if (call.problem.slots() <= max_recounted_slots) return launch_sort_fused(call, shape, NoFusedWork{});
  if (call.router != nullptr) route(call.route_call());
  const int blocks = counting_blocks(call.problem);
  const LargeSort sort{Sort(call, shape, blocks), call.region<int32_t>(Region::counts)};
  const Launch grid{blocks, sort_threads, 0, call.stream, Start::early};
  launch<count_kernel>("launching the sort", grid, sort);
  launch<place_kernel>("launching the sort", grid, sort);
}

}  // namespace turnout::gpu
