#include "turnout/cache.h"

#include "binding.h"

namespace turnout::python {
namespace {

void call_write_kv_cache(const AlignedRows& k, const AlignedRows& v, const Tensor& k_cache,
                         const Tensor& v_cache, const Tensor& slots, const std::optional<Tensor>& k_scale,
                         const std::optional<Tensor>& v_scale) {
  Launch(k).run(
      [&](Stream stream) { write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale, stream); });
}

void call_write_mla_cache(const AlignedRows& latent, const AlignedRows& rope, const Tensor& cache,
                          const Tensor& slots, const std::optional<Tensor>& cache_scale) {
  Launch(latent).run(
      [&](Stream stream) { write_mla_cache(latent, rope, cache, slots, cache_scale, stream); });
}

nb::object call_rope_write_mla(const AlignedRows& q_rope, const AlignedRows& latent, const AlignedRows& rope,
                               const Tensor& cache, const Tensor& slots, const AlignedRows& cos_sin,
                               const std::optional<Tensor>& positions, bool interleaved,
                               const std::optional<AlignedRows>& norm, float epsilon,
                               const std::optional<Tensor>& cache_scale,
                               const std::optional<AlignedRows>& out) {
  Launch launch(q_rope);
  const Tensor result = launch.output(out);
  launch.run([&](Stream stream) {
    rope_write_mla(q_rope, latent, rope, cache, slots, {cos_sin, positions, interleaved}, result,
                   {norm, epsilon, cache_scale}, stream);
  });
  return result.object;
}

void call_write_index_cache(const AlignedRows& keys, const Tensor& cache, const Tensor& slots,
                            const std::optional<Tensor>& scales, bool round_scales) {
  Launch(keys).run([&](Stream stream) {
    write_index_cache(keys, {cache, scales}, slots, round_scales, stream);
  });
}

const Registration registration([](nb::module_& module) {
  def(module, "write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale) -> None", call_write_kv_cache);
  def(module, "write_mla_cache(latent, rope, cache, slots, cache_scale) -> None", call_write_mla_cache);
  def(module,
      "rope_write_mla(q_rope, latent, rope, cache, slots, cos_sin, positions, interleaved, norm, epsilon, "
      "cache_scale, out) -> torch.Tensor",
      call_rope_write_mla);
  def(module, "write_index_cache(keys, cache, slots, scales, round_scales) -> None", call_write_index_cache);
});

}  // namespace
}  // namespace turnout::python
