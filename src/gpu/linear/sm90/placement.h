// A launch that starts early gets its blocks wherever SMs have room, so some may get two and others none. One
// SM draws only 60 GB/s, and a product then takes a third longer.
#pragma once

#include <algorithm>

#include "base/calls/linear.h"

namespace turnout::gpu::sm90 {

/// The shared memory to ask for. With more than half of an SM's, two blocks do not fit on it.
inline size_t spreading_shared_bytes(const LinearCall& call, int64_t blocks, size_t needed) {
  // An SM reads twice this in a microsecond.
  constexpr int64_t small_bytes = int64_t{32} * 1024;
  const WeightData& weight = *call.problem.weight;
  const int sms = call.device.multiprocessors;
  const bool matters =
      blocks <= sms && int64_t{weight.experts} * weight.rows * weight.row_bytes() > sms * small_bytes;
  return std::max<size_t>(needed, matters ? call.device.shared_bytes / 2 + 1024 : 0);
}

}  // namespace turnout::gpu::sm90
