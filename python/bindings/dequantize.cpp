#include "binding.h"
#include "ops/dequantize/internal.h"

namespace turnout::python {
namespace {

void call_dequantize(const Weight& weight, const Tensor& out) {
  Launch(out).run([&](Stream stream) { dequantize(weight, out, stream); });
}

const Registration registration([](nb::module_& module) {
  def(module, "dequantize(weight: Weight, out) -> None", call_dequantize);
});

}  // namespace
}  // namespace turnout::python
