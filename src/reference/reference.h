// Each operation in plain float64, on host memory: the specification of what the kernels compute.
#pragma once

#include "common/moe_call.h"

namespace turnout::reference {

/// Writes [tokens, hidden] contiguous values to `out`. Nothing is rounded, but FP8 inputs by their rule.
void moe(const MoeProblem& problem, TokenRows x, const Choices& choices, double* out);

void route(const RouteCall& call);

}  // namespace turnout::reference
