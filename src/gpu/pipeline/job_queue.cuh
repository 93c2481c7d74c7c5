// A ring in shared memory by which one warp hands jobs to all the others.
#pragma once

#include "gpu/pipeline/pipeline.cuh"

namespace turnout::gpu {

/// `Job::product` is negative in the job that ends the queue. Whole warps call each function but the first.
template <class Job>
class JobQueue {
 public:
  static constexpr int depth = 4;
  using Cursor = PipelineState<depth>;

  __device__ void initialize(int reading_warps) {
    pipeline_.initialize(warp_size, reading_warps * warp_size);
  }

  /// Waits for room.
  __device__ Job& reserve(const Cursor& at) {
    pipeline_.producer_acquire(at);
    return jobs_[at.index];
  }

  __device__ void publish(Cursor& at) {
    pipeline_.producer_commit(at);
    at.advance();
  }

  __device__ void close(Cursor& at) {
    Job& job = reserve(at);
    if (lane_index() == 0) job.product = -1;
    publish(at);
  }

  /// Whether every reader is through with a published job. It can be looked at until its place is reserved
  /// again.
  [[nodiscard]] __device__ bool is_done(const Cursor& at) { return pipeline_.is_released(at); }
  [[nodiscard]] __device__ const Job& job(const Cursor& at) const { return jobs_[at.index]; }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    for (Cursor at;; at.advance()) {
      pipeline_.consumer_wait(at);
      const Job& job = jobs_[at.index];
      if (uniform(job.product) < 0) return;
      body(job);
      pipeline_.consumer_release(at);
    }
  }

 private:
  Job jobs_[depth];
  Pipeline<depth> pipeline_;
};

}  // namespace turnout::gpu
