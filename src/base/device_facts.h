#pragma once

#include "base/base.h"

namespace turnout {

/// All that a plan may know of its device. Tests make these up, so plans are tested without a GPU.
struct DeviceFacts {
  bool is_gpu = false;
  /// 90 for Hopper; 942 for gfx942.
  int compute_capability = 0;
  int multiprocessors = 0;
  /// The most shared memory that one block can have.
  int shared_bytes = 0;
  bool is_amd = false;
};

}  // namespace turnout
