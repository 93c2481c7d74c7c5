// Copies from global to shared memory that overlap other work: by cp.async on NVIDIA's cards, and through
// registers on AMD's.
#pragma once

#include <type_traits>

#include "gpu/runtime/device.cuh"

#ifndef TURNOUT_HIP
#include "gpu/ptx/cp_async.cuh"
#endif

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

  __device__ __forceinline__ void finish(int index) const { *to_[index] = values_[index]; }

 private:
  /// The compiler would keep an array of HIP's own vector types in scratch memory.
  using Vector = uint32_t __attribute__((vector_size(16)));
  using Bits = std::conditional_t<sizeof(T) == 16, Vector, T>;

  Bits* to_[Count];
  Bits values_[Count];
};

__device__ inline void cp_async_commit() {}

template <int Pending>
__device__ inline void cp_async_wait() {}

#else

/// Without it, the bytes reach shared memory in `finish`, and no sooner.
inline constexpr bool has_cp_async = true;

/// One thread's `Count` copies of 4 or 16 bytes.
template <class T, int Count>
class AsyncCopies {
 public:
  /// Writes zeros, and reads nothing, unless `exists`.
  __device__ __forceinline__ void start(int /*index*/, T* to, const void* from, bool exists) {
    const uint32_t address = shared_address(to);
    const int bytes = exists ? sizeof(T) : 0;
    if constexpr (sizeof(T) == 16) {
      cp_async_cg(address, from, bytes);
    } else {
      cp_async_word(address, from, bytes);
    }
  }

  __device__ __forceinline__ void finish(int /*index*/) const {}
};

#endif

/// `cp_async_wait` for a count that is known only at run time. It leaves two groups pending at most.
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
