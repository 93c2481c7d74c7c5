// Barriers in shared memory, and counters in global memory.
#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu::sm90 {

/// True in one lane of a whole warp.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// An mbarrier. A phase ends when the expected arrivals and bytes have all come.
class Barrier {
 public:
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives, and makes the phase wait for this many bytes of tensor copies too.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Returns once the phase of this parity has ended. On a new barrier, parity 1 has.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// Whether `wait` would return at once. A whole warp calls this, and gets one answer.
  [[nodiscard]] __device__ bool has_ended(uint32_t parity) {
    uint32_t ended = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; vote.sync.all.pred p, p, -1; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Waits for `threads` threads, in whole warps, to call this with the same `name`. `__syncthreads` has name
/// 0.
__device__ inline void meet(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// Counts towards a `meet`, without waiting.
__device__ inline void pass_by(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// `meet`, which also tells whether every thread's `vote` is true.
__device__ inline bool all_agree(int name, int threads, bool vote) {
  uint32_t all = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(all)
               : "r"(name), "r"(threads), "r"(static_cast<int>(vote))
               : "memory");
  return all != 0;
}

/// Shows freshly initialised barriers to the tensor copy engine.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Whoever sees the sum by `load_acquire` also sees the writes that came before this.
__device__ inline void add_release(int32_t* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline int load_acquire(const int32_t* counter) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

/// A place in a ring of `Size` buffers, and the parity of the lap.
template <int Size>
struct RingCursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++index == Size) {
      index = 0;
      parity ^= 1;
    }
  }
};

}  // namespace turnout::gpu::sm90
