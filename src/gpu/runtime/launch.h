// The one place that launches kernels and reads CUDA's or HIP's errors.
#pragma once

#ifdef TURNOUT_HIP
#include <hip/hip_runtime.h>
/// A name that CUDA and HIP spell alike but for its prefix.
#define TURNOUT_RUNTIME(name) hip##name
#else
#include <cuda_runtime.h>
#define TURNOUT_RUNTIME(name) cuda##name
#endif

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "base/base.h"
#include "turnout/tensor.h"

namespace turnout::gpu {

/// Throws an Error of kind `device` unless `status` is success.
void check(TURNOUT_RUNTIME(Error_t) status, const char* what);

/// `early` is a programmatic dependent launch, on cards that have them. Such a kernel calls
/// `griddepcontrol_wait` before it touches what earlier ones use. If the next one is of the same call and
/// reads anything before its own wait, this one waits before it lets that start.
enum class Start : uint8_t { after_previous, early };

struct Launch {
  int blocks;
  int threads;
  size_t shared_bytes;
  Stream stream;
  Start start;
  /// The blocks of a cluster, on cards that have them.
  int cluster = 1;
};

/// The grid for a kernel whose blocks stride over `work` items. HIP counts a grid's threads in 32 bits.
inline int grid_blocks(int64_t work) { return static_cast<int>(std::clamp<int64_t>(work, 1, 1 << 21)); }

#ifdef TURNOUT_HIP

template <auto Kernel, class Params>
void launch(const char* name, const Launch& shape, Params params) {
  hipLaunchKernelGGL(Kernel, dim3(shape.blocks), dim3(shape.threads), shape.shared_bytes,
                     static_cast<hipStream_t>(shape.stream), params);
  check(hipGetLastError(), name);
}

#else

/// Lets `kernel` have all the shared memory of the current device, unless `contexts` has the current one's
/// bit.
void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& contexts);

void launch_erased(const void* kernel, const char* name, const Launch& shape, void* params);

/// Every kernel takes one struct. One with `shared_bytes` declares no other shared memory.
template <auto Kernel, class Params>
void launch(const char* name, const Launch& shape, Params params) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Params)>);
  static std::atomic<uint64_t> contexts{0};
  const auto* kernel = reinterpret_cast<const void*>(Kernel);
  if (shape.shared_bytes > 0) allow_shared_memory(kernel, contexts);
  launch_erased(kernel, name, shape, &params);
}

#endif

}  // namespace turnout::gpu
