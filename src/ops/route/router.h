#pragma once

#include "base/calls/route.h"

namespace turnout {

/// Checks the arguments that `route` and `moe_from_logits` share.
Router make_router(const char* function, const TensorView& logits, int top_k, const RouteOptions& options);

}  // namespace turnout
