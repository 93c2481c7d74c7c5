// The host side of the portable kernel of `linear`.
#pragma once

#include "base/calls/linear.h"

namespace turnout::gpu::portable {

void run_linear(const LinearCall& call);

}  // namespace turnout::gpu::portable
