// What `linear` and the cache writes share with `rms_norm`.
#pragma once

#include "base/calls/norm.h"
#include "base/checks.h"
#include "turnout/norm.h"

namespace turnout {

/// Checks a matrix whose rows kernels load in vectors.
TokenRows token_rows(const Argument& argument);

/// Checks a norm's weights for rows of `columns`, and its epsilon.
const uint16_t* norm_weights(const Anchor& x, const char* name, const TensorView& weights, int64_t columns,
                             float epsilon);

/// `x` is a checked matrix. The names are those of the norm's weights and of `out` in the caller's signature.
NormCall norm_call(const Anchor& x, const Norm& norm, const char* weight_name, const NamedView& out);

}  // namespace turnout
