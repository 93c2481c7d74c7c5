#include "binding.h"
#include "ops/moe/internal.h"
#include "ops/plan.h"

namespace turnout::python {
namespace {

/// The functions that end with `MoeOptions`' fields. `Options` are their types, in order.
template <class... Options>
struct WithOptions {
  static nb::object call_moe(const AlignedRows& x, const Experts& experts, const Tensor& ids,
                             const Tensor& gates, const std::optional<AlignedRows>& out,
                             const std::optional<Tensor>& workspace, const Options&... options) {
    Launch launch(x);
    const Tensor result = launch.output(out);
    const WorkspaceSource scratch = launch.workspace(workspace);
    launch.run(
        [&](Stream stream) { run_moe(x, experts, ids, gates, result, scratch, {options...}, stream); });
    return result.object;
  }

  static nb::object call_moe_from_logits(const AlignedRows& x, const Experts& experts, const Tensor& logits,
                                         int top_k, Score score, bool normalize, float epsilon,
                                         const std::optional<Tensor>& bias, int groups, int top_groups,
                                         float scale, const std::optional<Tensor>& padding,
                                         const std::optional<AlignedRows>& out,
                                         const std::optional<Tensor>& workspace, const Options&... options) {
    const RouteOptions routing{score, normalize, epsilon, bias, groups, top_groups, scale, padding};
    Launch launch(x);
    const Tensor result = launch.output(out);
    const WorkspaceSource scratch = launch.workspace(workspace);
    launch.run([&](Stream stream) {
      run_moe_from_logits(x, experts, logits, top_k, result, scratch, routing, {options...}, stream);
    });
    return result.object;
  }

  static bool call_router_and_moe(const AlignedRows& x, const AlignedRows& norm, float norm_epsilon,
                                  const std::optional<AlignedRows>& residual,
                                  const std::optional<Tensor>& summed, const Tensor& weight,
                                  const std::optional<Tensor>& weight_bias, const Tensor& normed,
                                  const Experts& experts, const Tensor& logits, int top_k, const Tensor& out,
                                  const std::optional<Experts>& shared,
                                  const std::optional<nb::callable>& after_router, Score score,
                                  bool normalize, float epsilon, const std::optional<Tensor>& bias,
                                  int groups, int top_groups, float scale,
                                  const std::optional<Tensor>& padding, const Options&... options) {
    const RouteOptions routing{score, normalize, epsilon, bias, groups, top_groups, scale, padding};
    RouterInputs inputs{x, {norm, norm_epsilon, residual, summed}, weight, weight_bias, shared, {}};
    // Only a GPU's kernel calls it, and so with the GIL.
    if (after_router) inputs.after_router = [&] { (*after_router)(); };
    const std::optional<Tensor> no_workspace;
    Launch launch(x);
    const WorkspaceSource scratch = launch.workspace(no_workspace);
    bool ran = false;
    launch.run([&](Stream stream) {
      ran = try_router_and_moe(inputs, normed, experts, logits, top_k, out, scratch, routing, {options...},
                               stream);
    });
    return ran;
  }

  static nb::object call_reference(const AlignedRows& x, const Experts& experts, const Tensor& ids,
                                   const Tensor& gates, const Options&... options) {
    Launch launch(x);
    const Tensor result = launch.output(std::optional<Tensor>(), DType::fp64, {x.size(0), x.size(1)});
    launch.run([&](Stream /*stream*/) { reference_moe(x, experts, ids, gates, result, {options...}); });
    return result.object;
  }

  static Plan call_explain(const std::optional<DeviceFacts>& device, const Experts& experts, int tokens,
                           int top_k, DType dtype, const Options&... options) {
    return explain_on(device ? *device : facts_of(experts.device()), experts, tokens, top_k, dtype,
                      {options...});
  }

  static void bind(nb::module_& module, const std::string& names) {
    const std::string run = names + ") -> torch.Tensor";
    def(module, "moe(x, experts: Experts, ids, gates, out, workspace, " + run, call_moe);
    def(module,
        "moe_from_logits(x, experts: Experts, logits, top_k, score, normalize, epsilon, bias, groups, "
        "top_groups, scale, padding, out, workspace, " +
            run,
        call_moe_from_logits);
    def(module,
        "try_router_and_moe(x, norm, norm_epsilon, residual, summed, weight, weight_bias, normed, "
        "experts: Experts, logits, top_k, out, shared: Experts | None, after_router: object, score, "
        "normalize, epsilon, bias, groups, top_groups, scale, padding, " +
            names + ") -> bool",
        call_router_and_moe);
    def(module, "reference_moe(x, experts: Experts, ids, gates, " + run, call_reference);
    def(module,
        "explain(device: DeviceFacts | None, experts: Experts, tokens, top_k, dtype: DType, " + names +
            ") -> Plan",
        call_explain);
  }
};

/// For a tuning, which applies only where every other option has its default.
Plan explain_kernel(const Experts& experts, int tokens, int top_k, DType dtype, const std::string& kernel) {
  return explain(experts, tokens, top_k, dtype, {.kernel = kernel});
}

const Registration registration([](nb::module_& module) {
  WithOptions<bool, bool, std::string>::bind(module, "gate_input, batch_invariant, kernel");
  def(module, "explain_kernel(experts: Experts, tokens, top_k, dtype: DType, kernel) -> Plan",
      explain_kernel);
});

}  // namespace
}  // namespace turnout::python
