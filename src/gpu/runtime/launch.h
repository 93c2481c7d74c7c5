// The one place that launches kernels and reads CUDA's errors.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "common/base.h"
#include "turnout/tensor.h"

namespace turnout::gpu {

/// Throws an Error of kind `device` unless `status` is success.
void check(cudaError_t status, const char* what);

/// A call's first kernel starts after all earlier work on the stream. Each later one may start early, and
/// calls `wait_for_previous_kernel` before it reads what the one before it wrote.
enum class Start : uint8_t { after_previous, early };

struct Launch {
  int blocks;
  int threads;
  size_t shared_bytes;
  Stream stream;
  Start start;
};

/// The grid for a kernel whose blocks stride over `work` items.
inline int grid_blocks(int64_t work) { return static_cast<int>(std::clamp<int64_t>(work, 1, 1 << 30)); }

/// Lets `kernel` have all the shared memory of the current device, unless its bit in `devices` says so.
void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& devices);

void launch_erased(const void* kernel, const char* name, const Launch& shape, void* arguments);

/// Every kernel takes one struct. One with `shared_bytes` declares no other shared memory.
template <auto Kernel, class Arguments>
void launch(const char* name, const Launch& shape, Arguments arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments)>);
  static std::atomic<uint64_t> devices{0};
  const auto* kernel = reinterpret_cast<const void*>(Kernel);
  if (shape.shared_bytes > 0) allow_shared_memory(kernel, devices);
  launch_erased(kernel, name, shape, &arguments);
}

}  // namespace turnout::gpu
