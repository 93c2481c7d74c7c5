// A plan in words.
#pragma once

#include <array>

#include "ops/plan.h"
#include "turnout/plan.h"

namespace turnout {

inline constexpr std::array region_names{
    "ids",          "gates",        "positions",    "counts",          "order",
    "tiles",        "inputs",       "input scales", "intermediate",    "intermediate scales",
    "slot outputs", "first result", "accumulators", "partial outputs", "partial log-sum-exps",
    "merge tasks",  "scores"};
static_assert(region_names.size() == region_count);

inline std::string counted(int count, const char* thing) {
  return join(count, ' ', thing, count == 1 ? "" : "s");
}

/// Each operation overloads `problem_text`, whose lines come first.
template <class Problem>
Plan explain_problem(const char* function, const Problem& problem, const DeviceFacts& device,
                     std::string_view forced) {
  const KernelPlan<Problem> plan = plan_for(function, problem, device, forced);
  std::string steps = problem.tokens > 0 ? plan.kernel->describe(problem, device) : "none";
  if constexpr (requires { problem.first_step(); }) {
    if (problem.tokens > 0 && problem.first_step() != nullptr)
      steps = join(problem.first_step(), plan.kernel->fuses(problem) ? ", and in that launch " : "; ", steps);
  }
  std::string text = join(problem_text(problem), "kernel:    ", plan.kernel->name, "\nsteps:     ", steps,
                          "\nworkspace: ", plan.workspace_bytes, " bytes");
  for (int index = 0; index < region_count; ++index) {
    const size_t size = plan.layout.size(static_cast<Region>(index));
    if (size > 0) text += join("\n  ", region_names[index], ": ", size);
  }
  text += "\npassed over:";
  for (const auto& kernel : kernel_table(problem, device)) {
    if (&kernel == plan.kernel) continue;
    const char* reason = kernel.refuses(problem, device);
    if (reason == nullptr)
      reason = kernel.is_called(forced) ? kernel.defers(problem, device) : "another kernel was forced";
    text += join("\n  ", kernel.name, ": ", reason != nullptr ? reason : "applies, but ranks lower");
  }
  return {plan.kernel->name, plan.workspace_bytes, text};
}

}  // namespace turnout
