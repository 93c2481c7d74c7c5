// Reads a batch's arrays past L1, for a kernel that reads them before the previous one has ended.
#pragma once

#include "gpu/ptx/memory_order.cuh"

namespace turnout::gpu {

struct FreshLoad {
  __device__ int operator()(const int32_t* from) const {
    return static_cast<int>(load_relaxed<uint32_t>(from));
  }
};

}  // namespace turnout::gpu
