#include "binding.h"
#include "formats/weight_data.h"
#include "turnout/experts.h"

namespace turnout::python {
namespace {

using View = const TensorView&;
using OptionalView = const std::optional<TensorView>&;

Experts make_experts(const Weight& gate_up, const Weight& down, Activation activation, GateLayout gate_layout,
                     std::optional<float> limit, std::optional<float> alpha, OptionalView gate_up_bias,
                     OptionalView down_bias, InputPrecision input_precision, OptionalView gate_up_input_scale,
                     OptionalView down_input_scale, OptionalView expert_map) {
  return {gate_up,
          down,
          {activation, gate_layout, limit, alpha, gate_up_bias, down_bias, input_precision,
           gate_up_input_scale, down_input_scale, expert_map}};
}

const Registration registration([](nb::module_& module) {
  nb::class_<Weight>(module, "Weight")
      .def_static("dense", &Weight::dense)
      .def_static("mxfp4", &Weight::mxfp4)
      .def_static("fp8", &Weight::fp8)
      .def_static("nvfp4", &Weight::nvfp4)
      .def_static("int4", [](View packed, View scales) { return Weight::int4(packed, scales); })
      .def_static("int4",
                  [](View packed, View scales, View zeros) { return Weight::int4(packed, scales, zeros); })
      .def_prop_ro("experts", &Weight::experts)
      .def_prop_ro("rows", &Weight::rows)
      .def_prop_ro("columns", &Weight::columns)
      .def_prop_ro("block_columns", [](const Weight& weight) { return Access::data(weight).block_columns; });
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("swiglu_oai", Activation::swiglu_oai)
      .value("relu2", Activation::relu2)
      .value("swiglu_step", Activation::swiglu_step)
      .value("situ", Activation::situ);
  nb::enum_<GateLayout>(module, "GateLayout")
      .value("separated", GateLayout::separated)
      .value("interleaved", GateLayout::interleaved)
      .value("none", GateLayout::none);
  nb::enum_<InputPrecision>(module, "InputPrecision")
      .value("native", InputPrecision::native)
      .value("fp8", InputPrecision::fp8)
      .value("int8", InputPrecision::int8);
  const nb::class_<Experts> experts(module, "Experts");
  def(module,
      "make_experts(gate_up: Weight, down: Weight, activation, gate_layout, limit, alpha, "
      "gate_up_bias: View | None, down_bias: View | None, input_precision, gate_up_input_scale: View | None, "
      "down_input_scale: View | None, expert_map: View | None) -> Experts",
      make_experts);
});

}  // namespace
}  // namespace turnout::python
