// turnout._native. It links no PyTorch. Each operation's file registers its own functions.
#include <nanobind/stl/vector.h>

#include <exception>
#include <sstream>

#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "base/calls/linear.h"
#include "base/calls/moe.h"
#include "binding.h"
#include "cpu/threads/release.h"
#include "ops/plan.h"
#include "turnout/plan.h"

namespace turnout::python {
namespace {

std::vector<void (*)(nb::module_&)>& registered() {
  static std::vector<void (*)(nb::module_&)> functions;
  return functions;
}

void translate(const std::exception_ptr& thrown, void* refusal_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const KernelRefused& refusal) {
    const nb::handle type = static_cast<PyObject*>(refusal_type);
    const nb::object error = type(refusal.what());
    error.attr("reason") = refusal.reason;
    PyErr_SetObject(type.ptr(), error.ptr());
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.kind() == Error::Kind::value) type = PyExc_ValueError;
    if (error.kind() == Error::Kind::type) type = PyExc_TypeError;
    PyErr_SetString(type, error.what());
  }
}

void bind_errors(nb::module_& module) {
  const nb::handle refusal_type =
      nb::exception<KernelRefused>(module, "KernelRefused", PyExc_ValueError).release();
  refusal_type.attr("reason") = "";
  // The translator that was registered last is tried first.
  nb::register_exception_translator(translate, refusal_type.ptr());
}

template <class Problem>
std::vector<std::string> kernel_names(const DeviceFacts& device) {
  std::vector<std::string> names;
  for (const auto& kernel : kernel_table(Problem{}, device)) names.emplace_back(kernel.name);
  return names;
}

void bind_plans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_ro("kernel", &Plan::kernel)
      .def_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_ro("description", &Plan::description);
  nb::class_<DeviceFacts>(module, "DeviceFacts")
      .def(nb::init<bool, int, int, int>(), nb::arg("is_gpu"), nb::arg("compute_capability"),
           nb::arg("multiprocessors"), nb::arg("shared_bytes"));
  def(module, "facts_of(ordinal) -> DeviceFacts", [](int ordinal) { return facts_of({ordinal}); });
  def(module, "release_team() -> None", cpu::release_team);
  def(module, "kernel_names(device: DeviceFacts) -> list[str]", kernel_names<MoeProblem>);
  def(module, "linear_kernel_names(device: DeviceFacts) -> list[str]", kernel_names<LinearProblem>);
  def(module, "attention_kernel_names(device: DeviceFacts) -> list[str]", kernel_names<AttentionProblem>);
  def(module, "indexer_kernel_names(device: DeviceFacts) -> list[str]", kernel_names<IndexerProblem>);
}

}  // namespace

Registration::Registration(void (*bind)(nb::module_&)) noexcept { registered().push_back(bind); }

Signature::Signature(const std::string& text, const std::vector<std::string>& annotations) {
  const size_t open = text.find('(');
  const size_t close = text.find(')');
  function = text.substr(0, open);
  for_stub = "def " + function + '(';
  std::istringstream list(text.substr(open + 1, close - open - 1));
  for (std::string parameter; std::getline(list >> std::ws, parameter, ',');) {
    const size_t colon = parameter.find(':');
    for_stub += join(parameters.empty() ? "" : ", ", parameter);
    if (colon == std::string::npos) for_stub += ": " + annotations.at(parameters.size());
    parameters.push_back(parameter.substr(0, colon));
  }
  if (parameters.size() != annotations.size()) {
    fail(function.c_str(), "the binding names ", parameters.size(), " parameters; expected ",
         annotations.size(), '.');
  }
  for_stub += text.substr(close);
}

}  // namespace turnout::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace turnout::python;
  // Handles that live in module globals are still alive when nanobind looks for leaks at exit.
  nb::set_leak_warnings(false);
  module.attr("__version__") = TURNOUT_VERSION;
  module.attr("max_rank") = turnout::TensorView::max_rank;
  module.attr("max_top_k") = turnout::max_top_k;
  bind_errors(module);
  bind_plans(module);
  for (const auto bind : registered()) bind(module);
}
