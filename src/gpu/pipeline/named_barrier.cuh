// Hardware barriers among some of a block's warps. Each kernel names the ones that it uses in an enum.
#pragma once

#include <type_traits>

#include "base/base.h"

namespace turnout::gpu {

/// One of a block's 16. `__syncthreads` has 0, so a kernel's enum starts at 1.
class NamedBarrier {
 public:
  /// `index` counts on from `name`, where each of several groups of warps has a barrier.
  template <class Name, class = std::enable_if_t<std::is_enum_v<Name>>>
  __device__ explicit NamedBarrier(Name name, int index = 0) : id_(static_cast<int>(name) + index) {}

  /// Waits until `threads` threads, in whole warps, have come.
  __device__ void sync(int threads) const {
    asm volatile("bar.sync %0, %1;" ::"r"(id_), "r"(threads) : "memory");
  }

  /// Counts towards a `sync`, without waiting.
  __device__ void arrive(int threads) const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id_), "r"(threads) : "memory");
  }

  /// `sync`, which also tells whether every thread's `vote` is true.
  [[nodiscard]] __device__ bool sync_and(int threads, bool vote) const {
    uint32_t all = 0;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(all)
        : "r"(id_), "r"(threads), "r"(static_cast<int>(vote))
        : "memory");
    return all != 0;
  }

 private:
  int id_;
};

}  // namespace turnout::gpu
