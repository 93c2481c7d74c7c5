// A plan in words.
#include <array>

#include "core/access.h"
#include "core/checks.h"
#include "core/plan.h"

namespace turnout {
namespace {

constexpr const char* function = "explain";

constexpr std::array<const char*, region_count> region_names{
    "ids",          "gates",        "positions",           "counts",       "order", "tiles", "inputs",
    "input scales", "intermediate", "intermediate scales", "slot outputs", "sums"};

std::string name_of(const WeightData& weight) {
  return weight.format == Format::dense ? name_of(weight.values.dtype) : name_of(weight.format);
}

std::string problem_text(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  return join("problem:   ", problem.tokens, problem.tokens == 1 ? " token of " : " tokens of ",
              name_of(problem.dtype), ", top-", problem.top_k, " of ", experts.map.global_count,
              " experts, hidden ", experts.hidden, ", intermediate ", experts.intermediate,
              "\nweights:   gate_up ", name_of(experts.gate_up), ", down ", name_of(experts.down),
              experts.fp8_inputs() ? ", with fp8 inputs\n" : "\n");
}

std::string workspace_text(const MoePlan& plan) {
  std::string text = join("workspace: ", plan.workspace_bytes, " bytes");
  for (int index = 0; index < region_count; ++index) {
    const size_t size = plan.layout.size(static_cast<Region>(index));
    if (size > 0) text += join("\n  ", region_names[index], ": ", size);
  }
  return text;
}

std::string others_text(const MoePlan& plan, const MoeProblem& problem, const DeviceFacts& device,
                        bool forced) {
  std::string text = "\npassed over:";
  for (const MoeKernel& kernel : kernel_table(device)) {
    if (&kernel == plan.kernel) continue;
    const char* reason = kernel.refuses(problem, device);
    if (reason == nullptr) reason = forced ? "another kernel was forced" : kernel.defers(problem, device);
    text += join("\n  ", kernel.name, ": ", reason != nullptr ? reason : "applies, but ranks lower");
  }
  return text;
}

}  // namespace

Plan explain_on(const DeviceFacts& device, const Experts& experts, int64_t tokens, int top_k, DType dtype,
                const MoeOptions& options) {
  const MoeProblem problem = make_problem(function, experts, tokens, top_k, dtype, options);
  const MoePlan plan = plan_moe(function, problem, device, options.kernel);
  return {plan.kernel->name, plan.workspace_bytes,
          join(problem_text(problem), "kernel:    ", plan.kernel->name,
               "\nsteps:     ", tokens > 0 ? plan.kernel->describe(problem, device) : "none", '\n',
               workspace_text(plan), others_text(plan, problem, device, !options.kernel.empty()))};
}

Plan explain(const Experts& experts, int64_t tokens, int top_k, DType dtype, const MoeOptions& options) {
  return explain_on(facts_of(experts.device()), experts, tokens, top_k, dtype, options);
}

size_t workspace_bytes(const Experts& experts, int64_t tokens, int top_k, DType dtype,
                       const MoeOptions& options) {
  const MoeProblem problem = make_problem("moe", experts, tokens, top_k, dtype, options);
  return plan_moe("moe", problem, facts_of(experts.device()), options.kernel).workspace_bytes;
}

}  // namespace turnout
