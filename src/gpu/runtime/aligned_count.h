#pragma once

#include <cstdint>

namespace turnout::gpu {

/// A worker count that divides `tasks` or is a multiple of it, if dropping at most a sixteenth of `workers`
/// gives one. Equal tasks then spread evenly.
inline int aligned_count(int64_t tasks, int workers) {
  for (int count = workers; tasks > 0 && count >= workers - workers / 16; --count) {
    if (count % tasks == 0 || tasks % count == 0) return count;
  }
  return workers;
}

}  // namespace turnout::gpu
