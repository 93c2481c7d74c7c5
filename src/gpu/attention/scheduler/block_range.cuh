// A block's walk through its share, kept in shared memory so that it takes no registers.
#pragma once

#include "gpu/attention/scheduler/find_range.cuh"

namespace turnout::gpu::portable {

/// All the block's threads call `start` and `next`, which synchronise them.
template <int Threads>
class BlockShare {
 public:
  /// Writes the block's entry of `cuts`, if there are any.
  __device__ void start(const Shares& shares, Cut* cuts) {
    search_.run(shares);
    if (thread_index() != 0) return;
    walk_ = ShareWalk(shares, static_cast<int>(blockIdx.x), search_.start());
    if (cuts != nullptr) cuts[blockIdx.x] = walk_.cut(shares);
    __threadfence();
  }

  /// False once the share is done.
  __device__ bool next(const Shares& shares) {
    __syncthreads();
    if (thread_index() == 0) more_ = walk_.next(shares, piece_);
    __syncthreads();
    return more_;
  }

  [[nodiscard]] __device__ const Piece& piece() const { return piece_; }

 private:
  ShareSearch<Threads> search_;
  ShareWalk walk_;
  Piece piece_;
  bool more_;
};

}  // namespace turnout::gpu::portable
