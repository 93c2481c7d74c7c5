// turnout._native: the C++ API, one to one. It links no PyTorch, and no view keeps its tensor alive.
#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include "binding.h"
#include "ops/access.h"
#include "ops/cache/checks.h"
#include "ops/plan.h"
#include "ops/reference_calls.h"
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
           nb::arg("top_groups"), nb::arg("scale"))
      .def("with_bias", [](RouteOptions options, nb::handle bias) {
        options.bias = view_of("bias", bias);
        return options;
      });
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
  module.def("kernel_names",
             [](const DeviceFacts& device) { return names_in(kernel_table(MoeProblem{}, device)); });
}

/// What the two calls of a layer share. Their tensors cross as they are, since a `View` object for each would
/// cost more than all the rest.
template <class Run>
nb::object run_layer(nb::handle x, const Experts& experts, std::int64_t top_k, nb::handle out,
                     nb::handle workspace, const MoeOptions& options, const Run& run) {
  const Tensor rows = with_aligned_rows("x", x);
  Workspace scratch(workspace, rows.view.device);
  std::size_t bytes = 0;
  if (!scratch.is_given() && rows.view.rank == 2) {
    try {
      bytes = workspace_bytes(experts, rows.view.shape[0], static_cast<int>(top_k), rows.view.dtype, options);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call fails too, and names the argument.
    }
  }
  const TensorView memory = scratch.of_size(bytes);
  const Tensor result = out.is_none() ? empty_like("out", rows.object) : with_aligned_rows("out", out);
  run_on(rows.view.device, [&](Stream stream) { run(rows.view, result.view, memory, stream); });
  return out.is_none() || result.object.is(out) ? result.object : out.attr("copy_")(result.object);
}

nb::object run_moe(nb::handle x, const Experts& experts, nb::handle ids, nb::handle gates,
                   const MoeOptions& options, nb::handle out, nb::handle workspace) {
  const TensorView ids_view = view_of("ids", ids);
  const TensorView gates_view = view_of("gates", gates);
  return run_layer(x, experts, ids_view.shape[1], out, workspace, options,
                   [&](View rows, View result, View memory, Stream stream) {
                     moe(rows, experts, ids_view, gates_view, result, memory, options, stream);
                   });
}

nb::object run_moe_from_logits(nb::handle x, const Experts& experts, nb::handle logits, int top_k,
                               const RouteOptions& route_options, const MoeOptions& options, nb::handle out,
                               nb::handle workspace) {
  const TensorView logits_view = view_of("logits", logits);
  return run_layer(
      x, experts, top_k, out, workspace, options, [&](View rows, View result, View memory, Stream stream) {
        moe_from_logits(rows, experts, logits_view, top_k, result, memory, route_options, options, stream);
      });
}

void bind_operations(nb::module_& module) {
  module.def("route", [](View logits, int top_k, View ids, View gates, const RouteOptions& options) {
    run_on(logits.device, [&](Stream stream) { route(logits, top_k, ids, gates, options, stream); });
  });
  const auto any = nb::arg().none();
  module.def("moe", &run_moe, any, nb::arg(), any, any, nb::arg(), any, any);
  module.def("moe_from_logits", &run_moe_from_logits, any, nb::arg(), any, nb::arg(), nb::arg(), nb::arg(),
             any, any);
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
  module.attr("max_positions") = turnout::max_positions;
  module.attr("max_top_k") = turnout::max_top_k;
  bind_enums(module);
  bind_tensors(module);
  bind_weights(module);
  bind_options(module);
  bind_plans(module);
  bind_operations(module);
  bind_attention(module);
}
