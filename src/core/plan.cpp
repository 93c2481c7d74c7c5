#include "core/plan.h"

#include <algorithm>

#include "core/access.h"
#include "core/checks.h"
#include "cpu/cpu.h"
#include "gpu/gpu.h"

namespace turnout {
namespace {

WorkspaceLayout layout_of(const MoeKernel& kernel, const MoeProblem& problem, const DeviceFacts& device) {
  WorkspaceLayout layout;
  if (problem.tokens == 0) return layout;
  layout.add<int32_t>(Region::ids, problem.slots());
  layout.add<float>(Region::gates, problem.slots());
  kernel.lay_out(problem, device, layout);
  return layout;
}

const MoeKernel& forced_kernel(const char* function, const MoeProblem& problem, const DeviceFacts& device,
                               std::string_view name) {
  std::string names;
  for (const MoeKernel& kernel : kernel_table(device)) {
    if (kernel.name == name) {
      if (const char* reason = kernel.refuses(problem, device)) {
        fail(function, "kernel \"", name, "\" does not apply: ", reason, '.');
      }
      return kernel;
    }
    names += join(names.empty() ? "" : ", ", kernel.name);
  }
  fail(function, "kernel is \"", name, "\"; expected one of ", names,
       device.is_gpu ? " on a GPU." : " on the CPU.");
}

}  // namespace

std::span<const MoeKernel> kernel_table(const DeviceFacts& device) {
  return device.is_gpu ? gpu::moe_kernels() : cpu::moe_kernels();
}

DeviceFacts facts_of(Device device) { return device.is_cpu() ? DeviceFacts{} : gpu::facts_of(device); }

MoeProblem make_problem(const char* function, const Experts& experts, int64_t tokens, int64_t top_k,
                        DType dtype, const MoeOptions& options) {
  check_range(function, "top_k", top_k, 1, max_top_k);
  check_range(function, "tokens", tokens, 0, max_slots / top_k);
  if (dtype != DType::bf16 && dtype != DType::fp16) {
    throw Error(Error::Kind::type,
                join(function, ": dtype is ", name_of(dtype), "; expected bfloat16 or float16."));
  }
  return {&Access::data(experts), static_cast<int>(tokens), static_cast<int>(top_k), dtype,
          options.gate_input,     options.batch_invariant};
}

MoePlan plan_moe(const char* function, const MoeProblem& problem, const DeviceFacts& device,
                 std::string_view forced) {
  MoePlan plan;
  const auto take = [&](const MoeKernel& kernel) {
    plan.kernel = &kernel;
    plan.layout = layout_of(kernel, problem, device);
    plan.workspace_bytes = std::max(plan.workspace_bytes, plan.layout.bytes());
  };
  if (!forced.empty()) {
    take(forced_kernel(function, problem, device, forced));
    return plan;
  }
  MoeProblem one_token = problem;
  one_token.tokens = std::min(problem.tokens, 1);
  for (const MoeKernel& kernel : kernel_table(device)) {
    if (kernel.refuses(one_token, device) != nullptr) continue;
    take(kernel);  // a smaller batch may choose this row, so the workspace covers it
    if (kernel.refuses(problem, device) == nullptr && kernel.defers(problem, device) == nullptr) return plan;
  }
  fail(function, "no kernel applies, which is a bug in the kernel table.");
}

}  // namespace turnout
