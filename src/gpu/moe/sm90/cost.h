// How long each Hopper kernel should take, which is how one is chosen.
#pragma once

#include "base/calls/moe.h"

namespace turnout::gpu::sm90 {

struct Microseconds {
  double decode;
  double prefill;
};

/// For even routing and a few slots an expert. Once prefill is ahead, it stays so for every larger batch. It
/// must: a plan that picks decode has no room for prefill, yet serves every smaller batch.
Microseconds predict(const MoeProblem& problem, const DeviceFacts& device);

}  // namespace turnout::gpu::sm90
