// The host side of the portable kernels of `linear`.
#pragma once

#include "base/calls/linear.h"

namespace turnout::gpu::portable {

/// On the tensor cores, for a weight whose rows can be loaded in vectors.
void run_tile_linear(const LinearCall& call);
/// For any weight.
void run_scalar_linear(const LinearCall& call);

}  // namespace turnout::gpu::portable
