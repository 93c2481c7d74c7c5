#pragma once

#include <cstdint>

namespace turnout::gpu {

/// Up to a sixteenth fewer than `workers`, so that equal tasks get whole workers or workers whole tasks.
inline int aligned_count(int64_t tasks, int workers) {
  for (int count = workers; tasks > 0 && count >= workers - workers / 16; --count) {
    if (count % tasks == 0 || tasks % count == 0) return count;
  }
  return workers;
}

}  // namespace turnout::gpu
