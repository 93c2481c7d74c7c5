// turnout._native: the C++ API, one to one. It knows nothing of PyTorch, and keeps no tensor alive.
#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include "binding.h"
#include "core/access.h"
#include "core/plan.h"
#include "turnout/turnout.h"

namespace turnout::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.kind() == Error::Kind::value) type = PyExc_ValueError;
    if (error.kind() == Error::Kind::type) type = PyExc_TypeError;
    PyErr_SetString(type, error.what());
  }
}

void bind_enums(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("bf16", DType::bf16)
      .value("fp16", DType::fp16)
      .value("fp32", DType::fp32)
      .value("fp64", DType::fp64)
      .value("e4m3", DType::e4m3)
      .value("e8m0", DType::e8m0)
      .value("uint8", DType::uint8)
      .value("int32", DType::int32)
      .value("int64", DType::int64);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("swiglu_oai", Activation::swiglu_oai)
      .value("relu2", Activation::relu2);
  nb::enum_<GateLayout>(module, "GateLayout")
      .value("separated", GateLayout::separated)
      .value("interleaved", GateLayout::interleaved)
      .value("none", GateLayout::none);
  nb::enum_<InputPrecision>(module, "InputPrecision")
      .value("native", InputPrecision::native)
      .value("fp8", InputPrecision::fp8)
      .value("int8", InputPrecision::int8);
  nb::enum_<Score>(module, "Score")
      .value("softmax", Score::softmax)
      .value("sigmoid", Score::sigmoid)
      .value("sqrt_softplus", Score::sqrt_softplus);
}

void bind_weights(nb::module_& module) {
  nb::class_<Weight>(module, "Weight")
      .def_static("dense", &Weight::dense)
      .def_static("mxfp4", &Weight::mxfp4)
      .def_static("fp8", &Weight::fp8)
      .def_static("nvfp4", &Weight::nvfp4)
      .def_static("int4", &Weight::int4)
      .def_prop_ro("experts", &Weight::experts)
      .def_prop_ro("rows", &Weight::rows)
      .def_prop_ro("columns", &Weight::columns);

  nb::class_<ExpertsOptions>(module, "ExpertsOptions")
      .def(nb::init<Activation, GateLayout, std::optional<float>, std::optional<float>, OptionalView,
                    OptionalView, InputPrecision, OptionalView, OptionalView, OptionalView>(),
           nb::arg("activation"), nb::arg("gate_layout"), nb::arg("limit").none(), nb::arg("alpha").none(),
           nb::arg("gate_up_bias").none(), nb::arg("down_bias").none(), nb::arg("input_precision"),
           nb::arg("gate_up_input_scale").none(), nb::arg("down_input_scale").none(),
           nb::arg("expert_map").none());

  nb::class_<Experts>(module, "Experts").def(nb::init<const Weight&, const Weight&, const ExpertsOptions&>());
}

void bind_options(nb::module_& module) {
  nb::class_<RouteOptions>(module, "RouteOptions")
      .def(nb::init<Score, bool, float, OptionalView, int, int, float>(), nb::arg("score"),
           nb::arg("normalize"), nb::arg("epsilon"), nb::arg("bias").none(), nb::arg("groups"),
           nb::arg("top_groups"), nb::arg("scale"));
  nb::class_<MoeOptions>(module, "MoeOptions").def(nb::init<bool, bool, const std::string&>());
}

void bind_plans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_ro("kernel", &Plan::kernel)
      .def_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_ro("description", &Plan::description);
  nb::class_<DeviceFacts>(module, "DeviceFacts")
      .def(nb::init<bool, int, int, int>(), nb::arg("is_gpu"), nb::arg("compute_capability"),
           nb::arg("multiprocessors"), nb::arg("shared_bytes"));
  module.def("explain", &explain);
  module.def("explain_on", &explain_on);
  module.def("workspace_bytes", &workspace_bytes);
  module.def("kernel_names", [](const DeviceFacts& device) { return names_in(kernel_table(device)); });
}

void bind_operations(nb::module_& module) {
  module.def("route", [](View logits, int top_k, View ids, View gates, const RouteOptions& options,
                         std::uintptr_t stream) {
    run_on(logits.device, [&] { route(logits, top_k, ids, gates, options, pointer(stream)); });
  });
  module.def("moe", [](View x, const Experts& experts, View ids, View gates, View out, View workspace,
                       const MoeOptions& options, std::uintptr_t stream) {
    run_on(x.device, [&] { moe(x, experts, ids, gates, out, workspace, options, pointer(stream)); });
  });
  module.def("moe_from_logits", [](View x, const Experts& experts, View logits, int top_k, View out,
                                   View workspace, const RouteOptions& route_options,
                                   const MoeOptions& options, std::uintptr_t stream) {
    run_on(x.device, [&] {
      moe_from_logits(x, experts, logits, top_k, out, workspace, route_options, options, pointer(stream));
    });
  });
  module.def("reference_moe", &reference_moe, nb::call_guard<nb::gil_scoped_release>());
  module.def("reference_route", &reference_route, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace turnout::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace turnout::python;
  // Handles that live in module globals are still alive when nanobind looks for leaks at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = TURNOUT_VERSION;
  module.attr("max_rank") = turnout::TensorView::max_rank;
  module.attr("max_top_k") = turnout::max_top_k;
  bind_enums(module);
  bind_views(module);
  bind_weights(module);
  bind_options(module);
  bind_plans(module);
  bind_operations(module);
  bind_attention(module);
}
