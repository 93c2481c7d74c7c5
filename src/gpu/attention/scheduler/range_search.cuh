// How a block finds the start of its stream-K range: by a prefix sum over the requests' costs. That needs no
// earlier launch, counter or cleared memory.
#pragma once

#include "gpu/attention/scheduler/stream_k.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// Lives in shared memory.
template <int Threads>
class RangeSearch {
 public:
  /// All the block's threads call this. It synchronises them twice.
  __device__ void run(const StreamKSchedule& schedule) {
    const int thread = static_cast<int>(threadIdx.x);
    const int per_thread = ceil_div(schedule.request_count, Threads);
    const int first = min(thread * per_thread, schedule.request_count);
    const int end = min(first + per_thread, schedule.request_count);
    int64_t own = 0;
    RequestCost cost;
    int long_request = -1;
    for (int request = end - 1; request >= first; --request) {
      cost = schedule.cost_of(request);
      if (cost.in_rounds > 0) long_request = request;
      own += schedule.total_of(cost);
    }
    int64_t inclusive = warp_inclusive_sum(own);
    if (lane_index() == warp_size - 1) warp_totals_[thread / warp_size] = inclusive;
    if (thread == 0) {
      start_.range.length = 0;
      start_.long_request = -1;
      first_total_ = schedule.total_of(cost);
    }
    __syncthreads();
    if (long_request >= 0) start_.long_request = long_request;
    if (own > 0) {
      int64_t total = 0;
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) {
        total += warp_totals_[warp];
        if (warp < thread / warp_size) inclusive += warp_totals_[warp];
      }
      const int64_t range_cost = schedule.range_cost_of(total, first_total_);
      const int64_t begin = range_cost * (blockIdx.x / schedule.blocks_per_group);
      if (int64_t offset = begin - (inclusive - own); offset >= 0 && offset < own) {
        int request = first;
        for (; offset >= schedule.total_of(cost); cost = schedule.cost_of(++request))
          offset -= schedule.total_of(cost);
        start_.range = RangeStart::of(request, cost, offset, range_cost,
                                      total - begin < range_cost ? total - begin : range_cost);
      }
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ const BlockStart& start() const { return start_; }

 private:
  static constexpr int warps = Threads / warp_size;

  int64_t warp_totals_[warps];
  int64_t first_total_;
  BlockStart start_;
};

/// The portable kernels' search and iterator, kept in shared memory to save registers. All the block's
/// threads call `start` and `next`, which synchronise them.
template <int Threads, Invariance Built = Invariance::never>
class BlockRange {
 public:
  /// Writes the block's entry of `merge_tasks`, unless that is null.
  __device__ void start(const StreamKSchedule& schedule, MergeTask* merge_tasks) {
    search_.run(schedule);
    if (thread_index() != 0) return;
    const int block = static_cast<int>(blockIdx.x);
    range_ = RangeIterator(schedule, block, search_.start());
    if (Built != Invariance::never) split_.fold = Fold::none;
    if (merge_tasks != nullptr) {
      merge_tasks[block] = schedule.is_invariant(Built)
                               ? MergeTask{}
                               : RangeIterator::merge_task(schedule, block, search_.start());
    }
    __threadfence();
  }

  /// Returns false at the end of the range.
  __device__ bool next(const StreamKSchedule& schedule) {
    __syncthreads();
    if (thread_index() == 0) more_ = range_.next<true, Built>(schedule, search_.start(), split_);
    __syncthreads();
    return more_;
  }

  [[nodiscard]] __device__ const Split& split() const { return split_; }

 private:
  RangeSearch<Threads> search_;
  RangeIterator range_;
  Split split_;
  bool more_;
};

}  // namespace turnout::gpu
