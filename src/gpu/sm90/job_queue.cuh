// A ring in shared memory by which one warp hands jobs to all the others.
#pragma once

#include "gpu/runtime/device.cuh"
#include "gpu/sm90/ptx/barrier.cuh"

namespace turnout::gpu::sm90 {

/// `Job::product` is negative in the job that ends the queue. Whole warps call each function but the first.
template <class Job>
class JobQueue {
 public:
  static constexpr int depth = 4;
  using Cursor = RingCursor<depth>;

  __device__ void initialize(int reading_warps) {
    for (int index = 0; index < depth; ++index) {
      full_[index].initialize(warp_size);
      empty_[index].initialize(reading_warps * warp_size);
    }
  }

  /// Waits for room.
  __device__ Job& reserve(const Cursor& at) {
    empty_[at.index].wait(at.parity ^ 1);
    return jobs_[at.index];
  }

  __device__ void publish(Cursor& at) {
    full_[at.index].arrive();
    at.advance();
  }

  __device__ void close(Cursor& at) {
    Job& job = reserve(at);
    if (lane_index() == 0) job.product = -1;
    publish(at);
  }

  /// Whether every reader is through with a published job. It can be looked at until its place is reserved
  /// again.
  [[nodiscard]] __device__ bool is_done(const Cursor& at) { return empty_[at.index].has_ended(at.parity); }
  [[nodiscard]] __device__ const Job& job(const Cursor& at) const { return jobs_[at.index]; }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    for (Cursor at;; at.advance()) {
      full_[at.index].wait(at.parity);
      const Job& job = jobs_[at.index];
      if (uniform(job.product) < 0) return;
      body(job);
      empty_[at.index].arrive();
    }
  }

 private:
  Job jobs_[depth];
  Barrier full_[depth];
  Barrier empty_[depth];
};

}  // namespace turnout::gpu::sm90
