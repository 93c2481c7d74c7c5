// Barriers in shared memory that count arrivals and bytes, on sm_90 and later.
#pragma once

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// A phase ends when the expected arrivals and bytes have all come.
class Mbarrier {
 public:
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  /// Arrives, and makes the phase wait for this many bytes of TMA copies too.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier `cp_async` calls are complete.
  __device__ void arrive_on_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Returns once the phase of this parity has ended. On a new barrier, phase 1 has.
  __device__ void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(address()),
        "r"(phase)
        : "memory");
  }

  /// `wait` for bytes that other blocks of the cluster send.
  __device__ void wait_for_cluster(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(address()),
        "r"(phase)
        : "memory");
  }

  /// Whether `wait` would return at once. A whole warp calls this, and gets one answer.
  [[nodiscard]] __device__ bool test_wait(uint32_t phase) {
    uint32_t ended = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; vote.sync.all.pred p, p, -1; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(phase)
        : "memory");
    return ended != 0;
  }

  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Makes freshly initialised barriers visible to TMA.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace turnout::gpu
