// A pipeline by which a scheduler warp hands work tiles to all the block's other warps.
#pragma once

#include "gpu/pipeline/pipeline.cuh"

namespace turnout::gpu {

/// A negative `WorkTile::gemm` ends the queue. One thread calls `initialize`; whole warps call the rest.
template <class WorkTile>
class WorkQueue {
 public:
  static constexpr int depth = 4;
  using State = PipelineState<depth>;

  __device__ void initialize(int reading_warps) {
    pipeline_.initialize(warp_size, reading_warps * warp_size);
  }

  /// Waits for a free entry.
  __device__ WorkTile& acquire(const State& state) {
    pipeline_.producer_acquire(state);
    return entries_[state.index];
  }

  __device__ void commit(State& state) {
    pipeline_.producer_commit(state);
    state.advance();
  }

  __device__ void close(State& state) {
    WorkTile& work = acquire(state);
    if (lane_index() == 0) work.gemm = -1;
    commit(state);
  }

  /// Whether every reader has finished a committed entry, which stays readable until it is acquired again.
  [[nodiscard]] __device__ bool is_released(const State& state) { return pipeline_.is_released(state); }
  [[nodiscard]] __device__ const WorkTile& entry(const State& state) const { return entries_[state.index]; }
  [[nodiscard]] __device__ int index_of(const WorkTile& work) const {
    return static_cast<int>(&work - entries_);
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    for (State state;; state.advance()) {
      pipeline_.consumer_wait(state);
      const WorkTile& work = entries_[state.index];
      if (uniform(work.gemm) < 0) return;
      body(work);
      pipeline_.consumer_release(state);
    }
  }

 private:
  WorkTile entries_[depth];
  Pipeline<depth> pipeline_;
};

}  // namespace turnout::gpu
