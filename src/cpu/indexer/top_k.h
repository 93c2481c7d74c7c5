#pragma once

#include "base/base.h"

namespace turnout::cpu {

/// Writes the positions of the `top_k` largest scores in ascending order, and returns their number. The
/// earlier wins a tie. NaN and minus infinity are never chosen.
int top_positions(const float* scores, int count, int top_k, int32_t* positions);

}  // namespace turnout::cpu
