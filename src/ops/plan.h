// The choice of a kernel and the layout of its workspace, for any operation's table; and the launch.
#pragma once

#include <algorithm>

#include "base/checks.h"
#include "base/kernel_row.h"
#include "gpu/gpu.h"

namespace turnout {

inline DeviceFacts facts_of(Device device) { return device.is_cpu() ? DeviceFacts{} : gpu::facts_of(device); }

/// The forced kernel refuses the call, or with none forced, every kernel does. Callers that try each kernel
/// in turn catch this alone.
struct KernelRefused : Error {
  KernelRefused(const char* function, std::string_view kernel, const std::string& why)
      : Error(Kind::value, kernel.empty()
                               ? join(function, ": no kernel applies: ", why, '.')
                               : join(function, ": kernel \"", kernel, "\" does not apply: ", why, '.')),
        reason(why) {}

  std::string reason;
};

template <class Problem>
struct KernelPlan {
  typename decltype(kernel_table(Problem{}, {}))::pointer kernel = nullptr;
  WorkspaceLayout layout;
  /// Enough for `layout`, and for the plan of any smaller batch.
  size_t workspace_bytes = 0;
};

/// Says why `forced` gave no plan.
template <class Problem>
[[noreturn]] void refuse_forced(const char* function, const Problem& problem, const DeviceFacts& device,
                                std::string_view forced) {
  std::string names;
  std::string reasons;
  const char* family = nullptr;
  for (const auto& kernel : kernel_table(problem, device)) {
    if (kernel.family != nullptr && kernel.family != family)
      names += join(names.empty() ? "" : ", ", kernel.family);
    family = kernel.family;
    names += join(names.empty() ? "" : ", ", kernel.name);
    const char* reason = kernel.is_called(forced) ? kernel.refuses(problem, device) : nullptr;
    if (reason == nullptr) continue;
    if (kernel.name != forced) reasons += join(reasons.empty() ? "" : "; ", "for \"", kernel.name, "\", ");
    reasons += reason;
  }
  if (!reasons.empty()) throw KernelRefused(function, forced, reasons);
  fail(function, "kernel is \"", forced, "\"; expected one of ", names,
       device.is_gpu ? " on a GPU." : " on the CPU.");
}

/// A pure host function. Throws if `forced` is not empty and names no kernel that applies.
template <class Problem>
KernelPlan<Problem> plan_for(const char* function, const Problem& problem, const DeviceFacts& device,
                             std::string_view forced = {}) {
  Problem smallest = problem;
  smallest.tokens = std::min(problem.tokens, 1);
  if constexpr (requires { problem.requests; }) smallest.requests = std::min(problem.requests, 1);
  KernelPlan<Problem> plan;
  for (const auto& kernel : kernel_table(problem, device)) {
    if (!kernel.is_called(forced) || kernel.refuses(smallest, device) != nullptr) continue;
    plan.kernel = &kernel;
    plan.layout = {};
    if (problem.tokens > 0) {
      if constexpr (requires { problem.lay_out_common(plan.layout); }) problem.lay_out_common(plan.layout);
      kernel.lay_out(problem, device, plan.layout);
    }
    // A smaller batch may choose this row even if this batch does not, so the workspace covers it.
    plan.workspace_bytes = std::max(plan.workspace_bytes, plan.layout.bytes());
    if (kernel.refuses(problem, device) != nullptr) continue;
    if (kernel.name == forced || kernel.defers(problem, device) == nullptr) return plan;
  }
  refuse_forced(function, problem, device, forced);
}

/// Plans `call.problem` for the anchor's device, and fills in the `PlannedCall`. `workspace(bytes)` gives the
/// memory, and `explain` names the function that sizes it. Returns the kernel, and the memory that it may
/// use.
auto plan_call(auto& call, const Anchor& anchor, std::string_view forced, const auto& workspace,
               const char* explain) {
  call.device = facts_of(anchor.view.device);
  const auto plan = plan_for(anchor.function, call.problem, call.device, forced);
  const TensorView scratch = workspace_of(anchor.function, workspace(plan.workspace_bytes),
                                          plan.workspace_bytes, anchor.view.device, anchor.name, explain);
  call.workspace = static_cast<uint8_t*>(scratch.data);
  call.layout = plan.layout;
  return std::pair{plan.kernel, scratch};
}

/// Calls `run(call)` with its device current. A plan is for the whole card, so that one workspace serves on
/// any stream; the grids are for the SMs that the stream may use.
template <class Call>
void run_on(Device device, void (*run)(const Call&), Call call) {
  if (device.is_cpu()) return run(call);
  const gpu::DeviceScope scope(device);
  if constexpr (requires { call.device; })
    call.device.multiprocessors = gpu::DeviceScope::multiprocessors(call.stream, call.device.multiprocessors);
  run(call);
}

/// For an operation with no kernel table. `on_gpu` is wrapped in `TURNOUT_RUN`.
template <class Call>
void run_on(Device device, void (*on_cpu)(const Call&), void (*on_gpu)(const Call&), const Call& call) {
  run_on(device, device.is_cpu() ? on_cpu : on_gpu, call);
}

}  // namespace turnout
