// What the Python binding and the tests call.
#pragma once

#include "turnout/weight.h"

namespace turnout {

/// Writes a packed weight's values to `out`: contiguous bf16, fp16 or fp32 [experts, rows, columns].
void dequantize(const Weight& weight, const TensorView& out, Stream stream = nullptr);

}  // namespace turnout
