// The cost model that chooses between Hopper's two MoE kernels.
#pragma once

#include "base/calls/moe.h"

namespace turnout::gpu::sm90 {

struct Microseconds {
  double decode;
  double prefill;
};

/// Assumes even routing and a few slots per expert. Once prefill is ahead, it must stay so for every larger
/// batch: a workspace planned for decode has no room for prefill, yet has to serve every smaller batch.
Microseconds predict(const MoeProblem& problem, const DeviceFacts& device);

}  // namespace turnout::gpu::sm90
