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

template <class Problem>
const KernelFor<Problem>& forced_kernel(const char* function, const Problem& problem,
                                        const DeviceFacts& device, std::string_view name) {
  std::string names;
  for (const auto& kernel : table_for<Problem>(device)) {
    if (kernel.name == name) {
      if (const char* reason = kernel.refuses(problem, device)) {
        fail(function, "kernel \"", name, "\" does not apply: ", reason, '.');
      }
      return kernel;
    }
    names.append(names.empty() ? "" : ", ").append(kernel.name);
  }
  fail(function, "kernel is \"", name, "\"; expected one of ", names,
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
  const auto take = [&](const KernelFor<Problem>& kernel) {
    plan.kernel = &kernel;
    plan.layout = layout_of(kernel, problem, device);
    plan.workspace_bytes = std::max(plan.workspace_bytes, plan.layout.bytes());
  };
  if (!forced.empty()) {
    take(forced_kernel(function, problem, device, forced));
    return plan;
  }
  const Problem smallest = smallest_batch(problem);
  for (const auto& kernel : table_for<Problem>(device)) {
    if (kernel.refuses(smallest, device) != nullptr) continue;
    take(kernel);  // a smaller batch may choose this row, so the workspace covers it
    if (kernel.refuses(problem, device) == nullptr && kernel.defers(problem, device) == nullptr) return plan;
  }
  fail(function, "no kernel applies, which is a bug in the kernel table.");
}

template KernelPlan<MoeProblem> plan_for(const char*, const MoeProblem&, const DeviceFacts&,
                                         std::string_view);
template KernelPlan<AttentionProblem> plan_for(const char*, const AttentionProblem&, const DeviceFacts&,
                                               std::string_view);
template KernelPlan<IndexerProblem> plan_for(const char*, const IndexerProblem&, const DeviceFacts&,
                                             std::string_view);

}  // namespace turnout
