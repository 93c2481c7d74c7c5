// A block's search for the start of its share: a prefix sum over the requests' costs.
#pragma once

#include "gpu/attention/scheduler/stream_k.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// In shared memory.
template <int Threads>
class ShareSearch {
 public:
  /// All the block's threads call this. It synchronises them twice.
  __device__ void run(const Shares& shares) {
    const int thread = static_cast<int>(threadIdx.x);
    const int each = ceil_div(shares.request_count, Threads);
    const int first = min(thread * each, shares.request_count);
    const int end = min(first + each, shares.request_count);
    int64_t own = 0;
    RequestCost cost;
    for (int request = end - 1; request >= first; --request) {
      cost = shares.cost_of(request);
      own += shares.total_of(cost);
    }
    int64_t through = warp_inclusive_sum(own);
    if (lane_index() == warp_size - 1) warp_totals_[thread / warp_size] = through;
    if (thread == 0) {
      start_.request = shares.request_count;
      first_total_ = shares.total_of(cost);
    }
    __syncthreads();
    if (own > 0) {
      int64_t total = 0;
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) {
        total += warp_totals_[warp];
        if (warp < thread / warp_size) through += warp_totals_[warp];
      }
      const int64_t share = shares.share_of(total, first_total_);
      const int64_t begin = share * (blockIdx.x / shares.team);
      const int64_t offset = begin - (through - own);
      if (offset >= 0 && offset < own)
        start_ = settled(shares, {first, offset, share, total - begin < share ? total - begin : share, cost});
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ const ShareStart& start() const { return start_; }

 private:
  static constexpr int warps = Threads / warp_size;

  static __device__ ShareStart settled(const Shares& shares, ShareStart start) {
    while (start.offset >= shares.total_of(start.cost)) {
      start.offset -= shares.total_of(start.cost);
      start.cost = shares.cost_of(++start.request);
    }
    return start;
  }

  int64_t warp_totals_[warps];
  int64_t first_total_;
  ShareStart start_;
};

}  // namespace turnout::gpu
