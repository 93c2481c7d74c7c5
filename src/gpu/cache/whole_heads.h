#pragma once

#include "base/calls/cache.h"

namespace turnout::gpu {

/// Launches the write, if it is a large one of the usual kind, and returns whether it was.
bool try_write_whole_heads(const CacheWrite& call);

}  // namespace turnout::gpu
