// What `moe`, the Python binding and the tests call, beyond the public API.
#pragma once

#include "base/calls/route.h"

namespace turnout {

/// Checks the arguments that `route` and `moe_from_logits` share.
Router make_router(const char* function, const TensorView& logits, int top_k, const RouteOptions& options);

/// `route` by the float64 reference, on the CPU.
void reference_route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
                     const RouteOptions& options = {});

}  // namespace turnout
