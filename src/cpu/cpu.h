// What the CPU back end offers the core.
#pragma once

#include <span>

#include "common/moe_call.h"

namespace turnout::cpu {

/// This back end's rows of the kernel table, best first. The last one refuses nothing.
std::span<const MoeKernel> moe_kernels();

void route(const RouteCall& call);

}  // namespace turnout::cpu
