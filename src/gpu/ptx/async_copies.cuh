// AsyncCopies from global to shared memory that overlap other work: by cp.async, or through registers on
// AMD's cards.
#pragma once

#include <type_traits>

#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

#ifdef TURNOUT_HIP

inline constexpr bool has_cp_async = false;

template <class T, int Count>
class AsyncCopies {
 public:
  __device__ __forceinline__ void start(int index, T* to, const void* from, bool exists) {
    to_[index] = reinterpret_cast<Bits*>(to);
    Bits bits{};
    if (exists) bits = *static_cast<const Bits*>(from);
    values_[index] = bits;
  }

  __device__ __forceinline__ void land(int index) const { *to_[index] = values_[index]; }

 private:
  /// AsyncCopies of HIP's own vector types are left in scratch memory.
  using Vector = uint32_t __attribute__((vector_size(16)));
  using Bits = std::conditional_t<sizeof(T) == 16, Vector, T>;

  Bits* to_[Count];
  Bits values_[Count];
};

__device__ inline void cp_async_commit() {}

template <int Pending>
__device__ inline void cp_async_wait() {}

#else

// NOLINTBEGIN(bugprone-branch-clone): it takes all assembly statements for the same

/// Otherwise the bytes reach shared memory in `land`, and no sooner.
inline constexpr bool has_cp_async = true;

/// One thread's copies of 4 or 16 bytes.
template <class T, int Count>
class AsyncCopies {
 public:
  /// Writes zeros, and reads nothing, unless `exists`.
  __device__ __forceinline__ void start(int /*index*/, T* to, const void* from, bool exists) {
    const uint32_t address = shared_address(to);
    const int bytes = exists ? sizeof(T) : 0;
    if constexpr (sizeof(T) == 16) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                   "r"(bytes)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(bytes)
                   : "memory");
    }
  }

  __device__ __forceinline__ void land(int /*index*/) const {}
};

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once all but this thread's newest `Pending` committed groups have landed.
template <int Pending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// NOLINTEND(bugprone-branch-clone)

#endif

/// The same for a count that is known only at run time. It leaves two groups pending at most.
__device__ inline void cp_async_wait(int pending) {
  if (pending >= 2) {
    cp_async_wait<2>();
  } else if (pending == 1) {
    cp_async_wait<1>();
  } else {
    cp_async_wait<0>();
  }
}

}  // namespace turnout::gpu
