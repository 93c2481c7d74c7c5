// A plan in words.
#include <array>

#include "base/checks.h"
#include "ops/plan.h"

namespace turnout {
namespace {

constexpr std::array region_names{"ids",
                                  "gates",
                                  "positions",
                                  "counts",
                                  "order",
                                  "tiles",
                                  "inputs",
                                  "input scales",
                                  "intermediate",
                                  "intermediate scales",
                                  "slot outputs",
                                  "first result",
                                  "accumulators",
                                  "partial outputs",
                                  "partial log-sum-exps",
                                  "partial owners",
                                  "scores"};
static_assert(region_names.size() == region_count);

std::string counted(int count, const char* thing) { return join(count, ' ', thing, count == 1 ? "" : "s"); }

std::string name_of(const WeightData& weight) {
  return weight.format == Format::dense ? name_of(weight.values.dtype) : name_of(weight.format);
}

std::string problem_text(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  return join(
      "problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.dtype), ", top-",
      problem.top_k, " of ", experts.map.global_count, " experts, hidden ", experts.hidden, ", intermediate ",
      experts.intermediate, "\nweights:   gate_up ", name_of(experts.gate_up), ", down ",
      name_of(experts.down),
      experts.quantizes_inputs() ? join(", with ", name_of(experts.input_precision), " inputs\n") : "\n");
}

template <class Problem>
std::string cache_text(const Problem& problem, DType dtype, const char* scales) {
  return join("\ncache:     ", counted(problem.pages, "page"), " of ", problem.page_size, " in ",
              name_of(dtype), scales, '\n');
}

std::string problem_text(const AttentionProblem& problem) {
  std::string text = join("problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.dtype));
  text += problem.kind == AttentionKind::sparse_mla
              ? join(", ", counted(problem.max_keys, "chosen key"), " each")
              : join(" in ", counted(problem.requests, "request"), " of up to ",
                     counted(problem.max_keys, "key"));
  text += join(", ", counted(problem.heads, "head"));
  text += problem.kind == AttentionKind::paged
              ? join(" over ", counted(problem.kv_heads, "KV head"), ", keys of ", problem.key_dim,
                     ", values of ", problem.value_dim)
              : join(", latent ", problem.value_dim, ", rope ", problem.key_dim - problem.value_dim);
  if (problem.window > 0) text += join(", window ", problem.window);
  if (problem.softcap > 0) text += join(", softcap ", problem.softcap);
  return text + cache_text(problem, problem.format == CacheFormat::plain ? problem.dtype : DType::e4m3,
                           problem.format == CacheFormat::e4m3_groups ? ", with four scales a row" : "");
}

std::string problem_text(const IndexerProblem& problem) {
  return join("problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.q_dtype), " in ",
              counted(problem.requests, "request"), ", top-", problem.top_k, " of up to ",
              counted(problem.max_keys, "key"), ", ", counted(problem.heads, "head"), " of ", problem.dim,
              cache_text(problem, problem.key_dtype, ""));
}

std::string workspace_text(size_t bytes, const WorkspaceLayout& layout) {
  std::string text = join("workspace: ", bytes, " bytes");
  for (int index = 0; index < region_count; ++index) {
    const size_t size = layout.size(static_cast<Region>(index));
    if (size > 0) text += join("\n  ", region_names[index], ": ", size);
  }
  return text;
}

template <class Problem>
std::string others_text(const KernelPlan<Problem>& plan, const Problem& problem, const DeviceFacts& device,
                        std::string_view forced) {
  std::string text = "\npassed over:";
  for (const auto& kernel : table_for<Problem>(device)) {
    if (&kernel == plan.kernel) continue;
    const char* reason = kernel.refuses(problem, device);
    if (reason == nullptr)
      reason = kernel.is_called(forced) ? kernel.defers(problem, device) : "another kernel was forced";
    text += join("\n  ", kernel.name, ": ", reason != nullptr ? reason : "applies, but ranks lower");
  }
  return text;
}

}  // namespace

template <class Problem>
Plan explain_problem(const char* function, const Problem& problem, const DeviceFacts& device,
                     std::string_view forced) {
  const KernelPlan<Problem> plan = plan_for(function, problem, device, forced);
  return {
      plan.kernel->name, plan.workspace_bytes,
      join(problem_text(problem), "kernel:    ", plan.kernel->name,
           "\nsteps:     ", problem.tokens > 0 ? plan.kernel->describe(problem, device) : "none", '\n',
           workspace_text(plan.workspace_bytes, plan.layout), others_text(plan, problem, device, forced))};
}

template Plan explain_problem(const char*, const MoeProblem&, const DeviceFacts&, std::string_view);
template Plan explain_problem(const char*, const AttentionProblem&, const DeviceFacts&, std::string_view);
template Plan explain_problem(const char*, const IndexerProblem&, const DeviceFacts&, std::string_view);

}  // namespace turnout
