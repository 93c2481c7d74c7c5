#include "binding.h"
#include "ops/absorbed_mla/internal.h"

namespace turnout::python {
namespace {

nb::object call_absorbed_mla(const AlignedRows& q_nope, const AlignedRows& q_rope, const AlignedRows& latent,
                             const AlignedRows& rope, const Tensor& cache, const Tensor& slots,
                             const Tensor& key_up, const Tensor& value_up, const ContiguousRows& block_table,
                             const ContiguousRows& query_starts, const ContiguousRows& kv_lens, float scale,
                             const AlignedRows& cos_sin, const std::optional<Tensor>& positions,
                             bool interleaved, const AlignedRows& norm, float epsilon) {
  Launch launch(q_nope);
  const Tensor out = launch.output(std::optional<Tensor>(), q_nope.dtype,
                                   {q_nope.size(0), q_nope.size(1), value_up.size(1)});
  const AbsorbedMlaInputs inputs{q_nope,
                                 q_rope,
                                 latent,
                                 rope,
                                 cache,
                                 slots,
                                 {cos_sin, positions, interleaved},
                                 {norm, epsilon},
                                 key_up,
                                 value_up,
                                 {block_table, query_starts, kv_lens},
                                 scale};
  const std::optional<Tensor> no_workspace;
  bool ran = false;
  launch.run(
      [&](Stream stream) { ran = try_absorbed_mla(inputs, out, launch.workspace(no_workspace), stream); });
  return ran ? out.object : nb::none();
}

const Registration registration([](nb::module_& module) {
  def(module,
      "try_absorbed_mla(q_nope, q_rope, latent, rope, cache, slots, key_up, value_up, block_table, "
      "query_starts, kv_lens, scale, cos_sin, positions, interleaved, norm, epsilon) -> torch.Tensor | None",
      call_absorbed_mla);
});

}  // namespace
}  // namespace turnout::python
