#include "binding.h"
#include "ops/linear/internal.h"
#include "ops/plan.h"

namespace turnout::python {
namespace {

using OptionalRows = const std::optional<AlignedRows>&;
using OptionalTensor = const std::optional<Tensor>&;

LinearOptions options_of(const char* function, OptionalTensor bias, OptionalRows norm, float epsilon,
                         OptionalRows residual, OptionalRows pending, OptionalRows summed,
                         OptionalRows normed, const std::string& activation, bool batch_invariant,
                         bool weight_ready, const std::string& kernel) {
  LinearOptions options{bias, {}, normed, {}, batch_invariant, weight_ready, kernel};
  if (norm) {
    options.norm = {*norm, epsilon, residual, summed, pending};
  } else if (residual || pending || summed) {
    fail(function, residual ? "residual" : (pending ? "pending" : "summed"),
         " was given without norm; expected the norm's weights too. To add to the result, use bias.");
  }
  if (activation == "silu") {
    options.activation = Activation::silu;
  } else if (!activation.empty()) {
    fail(function, "activation is \"", activation, "\"; expected \"silu\" or None.");
  }
  return options;
}

Tensor output_of(Launch& launch, const Tensor& x, const Weight& weight,
                 const std::optional<ContiguousRows>& out, DType dtype) {
  if (x.rank == 3) return launch.output(out, dtype, {x.size(0), x.size(1), weight.rows()});
  return launch.output(out, dtype, {x.size(0), weight.rows()});
}

nb::object call_linear(const AlignedRows& x, const Weight& weight, OptionalTensor bias, OptionalRows norm,
                       float epsilon, OptionalRows residual, OptionalRows pending, OptionalRows summed,
                       OptionalRows normed, const std::string& activation, bool fp32_out,
                       const std::optional<ContiguousRows>& out, OptionalTensor workspace,
                       bool batch_invariant, bool weight_ready, const std::string& kernel) {
  constexpr const char* function = "linear";
  const LinearOptions options = options_of(function, bias, norm, epsilon, residual, pending, summed, normed,
                                           activation, batch_invariant, weight_ready, kernel);
  LinearInputs inputs(function, x, weight, options);
  const DType dtype = fp32_out ? DType::fp32 : x.dtype;
  if (out) Argument(function, "out", *out).dtype({dtype});
  Launch launch(x);
  const Tensor result = output_of(launch, x, weight, out, dtype);
  launch.also_writes(summed);
  launch.also_writes(normed);
  const WorkspaceSource scratch = launch.workspace(workspace);
  launch.run([&](Stream stream) { inputs.run(result, scratch, stream); });
  return result.object;
}

Plan call_explain(const std::optional<DeviceFacts>& device, const AlignedRows& x, const Weight& weight,
                  OptionalTensor bias, OptionalRows norm, float epsilon, OptionalRows residual,
                  OptionalRows pending, OptionalRows summed, OptionalRows normed,
                  const std::string& activation, bool /*fp32_out*/, bool batch_invariant, bool weight_ready,
                  const std::string& kernel) {
  constexpr const char* function = "explain_linear";
  const LinearOptions options = options_of(function, bias, norm, epsilon, residual, pending, summed, normed,
                                           activation, batch_invariant, weight_ready, kernel);
  return LinearInputs(function, x, weight, options).explain(device ? *device : facts_of(x.device));
}

const Registration registration([](nb::module_& module) {
  const std::string inputs =
      "x, weight: Weight, bias, norm, epsilon, residual, pending, summed, normed, activation, fp32_out, ";
  def(module, "linear(" + inputs + "out, workspace, batch_invariant, weight_ready, kernel) -> torch.Tensor",
      call_linear);
  def(module,
      "explain_linear(device: DeviceFacts | None, " + inputs +
          "batch_invariant, weight_ready, kernel) -> Plan",
      call_explain);
});

}  // namespace
}  // namespace turnout::python
