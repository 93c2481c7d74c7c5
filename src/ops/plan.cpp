#include "ops/plan.h"

#include <algorithm>

#include "base/checks.h"
#include "cpu/cpu.h"

namespace turnout {
namespace {

template <class Problem>
WorkspaceLayout layout_of(const KernelFor<Problem>& kernel, const Problem& problem,
                          const DeviceFacts& device) {
  WorkspaceLayout layout;
  if (problem.tokens == 0) return layout;
  if constexpr (std::is_same_v<Problem, MoeProblem>) {
    layout.add<int32_t>(Region::ids, problem.slots());
    layout.add<float>(Region::gates, problem.slots());
  }
  kernel.lay_out(problem, device, layout);
  return layout;
}

/// Says why `forced` gave no plan.
template <class Problem>
[[noreturn]] void refuse(const char* function, const Problem& problem, const DeviceFacts& device,
                         std::string_view forced) {
  std::string names;
  std::string reasons;
  const char* family = nullptr;
  for (const auto& kernel : table_for<Problem>(device)) {
    if (kernel.family != nullptr && kernel.family != family)
      names += join(names.empty() ? "" : ", ", kernel.family);
    family = kernel.family;
    names += join(names.empty() ? "" : ", ", kernel.name);
    const char* reason = kernel.is_called(forced) ? kernel.refuses(problem, device) : nullptr;
    if (reason == nullptr) continue;
    if (kernel.name != forced) reasons += join(reasons.empty() ? "" : "; ", "for \"", kernel.name, "\", ");
    reasons += reason;
  }
  if (!reasons.empty()) fail(function, "kernel \"", forced, "\" does not apply: ", reasons, '.');
  fail(function, "kernel is \"", forced, "\"; expected one of ", names,
       device.is_gpu ? " on a GPU." : " on the CPU.");
}

template <class Problem>
Problem smallest_batch(Problem problem) {
  problem.tokens = std::min(problem.tokens, 1);
  if constexpr (requires { problem.requests; }) problem.requests = std::min(problem.requests, 1);
  return problem;
}

}  // namespace

std::span<const MoeKernel> kernel_table(const DeviceFacts& device) {
  return device.is_gpu ? gpu::moe_kernels() : cpu::moe_kernels();
}

std::span<const AttentionKernel> attention_kernel_table(const DeviceFacts& device) {
  return device.is_gpu ? gpu::attention_kernels() : cpu::attention_kernels();
}

std::span<const IndexerKernel> indexer_kernel_table(const DeviceFacts& device) {
  return device.is_gpu ? gpu::indexer_kernels() : cpu::indexer_kernels();
}

DeviceFacts facts_of(Device device) { return device.is_cpu() ? DeviceFacts{} : gpu::facts_of(device); }

template <class Problem>
KernelPlan<Problem> plan_for(const char* function, const Problem& problem, const DeviceFacts& device,
                             std::string_view forced) {
  KernelPlan<Problem> plan;
  const Problem smallest = smallest_batch(problem);
  for (const auto& kernel : table_for<Problem>(device)) {
    if (!kernel.is_called(forced) || kernel.refuses(smallest, device) != nullptr) continue;
    plan.kernel = &kernel;
    plan.layout = layout_of(kernel, problem, device);
    // A smaller batch may choose this row even if this batch does not, so the workspace covers it.
    plan.workspace_bytes = std::max(plan.workspace_bytes, plan.layout.bytes());
    if (kernel.refuses(problem, device) != nullptr) continue;
    if (kernel.name == forced || kernel.defers(problem, device) == nullptr) return plan;
  }
  refuse(function, problem, device, forced);
}

template KernelPlan<MoeProblem> plan_for(const char*, const MoeProblem&, const DeviceFacts&,
                                         std::string_view);
template KernelPlan<AttentionProblem> plan_for(const char*, const AttentionProblem&, const DeviceFacts&,
                                               std::string_view);
template KernelPlan<IndexerProblem> plan_for(const char*, const IndexerProblem&, const DeviceFacts&,
                                             std::string_view);

}  // namespace turnout
