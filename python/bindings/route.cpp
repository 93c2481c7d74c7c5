#include <algorithm>

#include "binding.h"
#include "ops/route/internal.h"

namespace turnout::python {
namespace {

/// `is_reference` picks the float64 reference, which takes the same arguments.
template <bool is_reference>
nb::object call_route(const Tensor& logits, int top_k, Score score, bool normalize, float epsilon,
                      const std::optional<Tensor>& bias, int groups, int top_groups, float scale,
                      const std::optional<Tensor>& padding, nb::handle out) {
  const RouteOptions options{score, normalize, epsilon, bias, groups, top_groups, scale, padding};
  std::pair<std::optional<Tensor>, std::optional<Tensor>> given;
  if (!out.is_none()) given = pair_of<Tensor, Tensor>("out", out, "(ids, gates)", "ids", "gates");
  // `route` refuses a top_k out of range, so it must not fail here as a size.
  const int columns = std::clamp(top_k, 0, max_top_k);
  Launch launch(logits);
  const Tensor ids = launch.output(given.first, DType::int32, {logits.size(0), columns});
  const Tensor gates = launch.output(given.second, DType::fp32, {logits.size(0), columns});
  launch.run([&](Stream stream) {
    is_reference ? reference_route(logits, top_k, ids, gates, options)
                 : route(logits, top_k, ids, gates, options, stream);
  });
  return nb::make_tuple(ids.object, gates.object);
}

const Registration registration([](nb::module_& module) {
  nb::enum_<Score>(module, "Score")
      .value("softmax", Score::softmax)
      .value("sigmoid", Score::sigmoid)
      .value("sqrt_softplus", Score::sqrt_softplus);
  const std::string signature =
      "(logits, top_k, score, normalize, epsilon, bias, groups, top_groups, scale, padding, out) "
      "-> tuple[torch.Tensor, torch.Tensor]";
  def(module, "route" + signature, call_route<false>);
  def(module, "reference_route" + signature, call_route<true>);
});

}  // namespace
}  // namespace turnout::python
