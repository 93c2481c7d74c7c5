#include "turnout/norm.h"

#include "binding.h"

namespace turnout::python {
namespace {

using OptionalRows = const std::optional<AlignedRows>&;

nb::object call_rms_norm(const AlignedRows& x, const AlignedRows& weight, float epsilon,
                         OptionalRows residual, OptionalRows pending, OptionalRows summed, OptionalRows out) {
  Launch launch(x);
  const Tensor result = launch.output(out);
  launch.also_writes(summed);
  launch.run([&](Stream stream) {
    rms_norm(x, {weight, epsilon, residual, summed, pending}, result, stream);
  });
  return result.object;
}

const Registration registration([](nb::module_& module) {
  def(module, "rms_norm(x, weight, epsilon, residual, pending, summed, out) -> torch.Tensor", call_rms_norm);
});

}  // namespace
}  // namespace turnout::python
