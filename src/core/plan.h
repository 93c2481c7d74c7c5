// The choice of a kernel and the layout of its workspace: pure host functions.
#pragma once

#include <span>
#include <string_view>

#include "common/moe_call.h"
#include "turnout/moe.h"

namespace turnout {

struct MoePlan {
  const MoeKernel* kernel = nullptr;
  WorkspaceLayout layout;
  /// Enough for `layout`, and for the plan of any smaller batch.
  size_t workspace_bytes = 0;
};

/// A back end's rows, best first. A larger batch never moves the choice to an earlier row.
std::span<const MoeKernel> kernel_table(const DeviceFacts& device);

/// Checks the sizes and the dtype that a caller gave.
MoeProblem make_problem(const char* function, const Experts& experts, int64_t tokens, int64_t top_k,
                        DType dtype, const MoeOptions& options);

/// Throws if `forced` is not empty and names no kernel that applies.
MoePlan plan_moe(const char* function, const MoeProblem& problem, const DeviceFacts& device,
                 std::string_view forced = {});

DeviceFacts facts_of(Device device);

}  // namespace turnout
