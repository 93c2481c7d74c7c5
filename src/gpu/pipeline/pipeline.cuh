// A circular buffer of stages in shared memory that producer warps fill and consumer warps drain.
//
//   producer_acquire -> producer_commit -> consumer_wait -> consumer_release -> producer_acquire ...
//
// With `Epilogue`, a third role has each stage after the consumers: epilogue_wait -> epilogue_release.
// Every lane arrives for itself. One lane could for its warp, but racecheck cannot follow that.
#pragma once

#include "gpu/ptx/mbarrier.cuh"

namespace turnout::gpu {

/// A role's position in the pipeline: its stage, and the parity of its passes through all of them.
template <int Stages>
struct PipelineState {
  int index = 0;
  uint32_t phase = 0;

  /// The state `count` stages before the first, for a role that trails another. Waits on those return at
  /// once.
  static __device__ PipelineState before_start(int count) { return {Stages - count, 1}; }

  /// The state after `count` calls of `advance`, for a role that counts its stages anyway.
  static __device__ PipelineState after(uint32_t count) {
    return {static_cast<int>(count % Stages), count / Stages % 2};
  }

  /// `stages` is for a pipeline whose depth the host chooses.
  __device__ void advance(int stages = Stages) {
    if (++index == stages) {
      index = 0;
      phase ^= 1;
    }
  }
};

template <int Stages, bool Epilogue = false>
class Pipeline {
 public:
  using State = PipelineState<Stages>;

  /// One thread calls this, with the arrivals that end each role's turn at a stage.
  __device__ void initialize(int producers, int consumers, int epilogue = 0) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      done_[0][stage].initialize(producers);
      done_[1][stage].initialize(consumers);
      if constexpr (Epilogue) done_[2][stage].initialize(epilogue);
    }
  }

  /// Waits until the stage is empty.
  __device__ void producer_acquire(const State& at) { done_[roles - 1][at.index].wait(at.phase ^ 1); }
  __device__ void producer_commit(const State& at) { full_barrier(at).arrive(); }
  /// For asynchronous copies, which arrive by themselves.
  __device__ Mbarrier& full_barrier(const State& at) { return done_[0][at.index]; }

  /// Waits until the stage is full.
  __device__ void consumer_wait(const State& at) { full_barrier(at).wait(at.phase); }
  __device__ void consumer_release(const State& at) { done_[1][at.index].arrive(); }
  /// For the consumers of another block, whose stages this block's producer fills too.
  __device__ Mbarrier& empty_barrier(const State& at) { return done_[1][at.index]; }
  /// Whether all the consumers have released the stage. A whole warp asks.
  [[nodiscard]] __device__ bool is_released(const State& at) {
    return done_[1][at.index].test_wait(at.phase);
  }

  __device__ void epilogue_wait(const State& at) { done_[1][at.index].wait(at.phase); }
  __device__ void epilogue_release(const State& at) { done_[2][at.index].arrive(); }

 private:
  static constexpr int roles = Epilogue ? 3 : 2;
  Mbarrier done_[roles][Stages];
};

}  // namespace turnout::gpu
