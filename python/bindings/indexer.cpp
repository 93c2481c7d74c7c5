#include "binding.h"
#include "ops/cache/checks.h"
#include "ops/indexer/internal.h"
#include "ops/plan.h"

namespace turnout::python {
namespace {

nb::object call_index_scores(const AlignedRows& q, const Tensor& weights, const Tensor& cache,
                             const ContiguousRows& block_table, const ContiguousRows& query_starts,
                             const ContiguousRows& kv_lens, const std::optional<Tensor>& scales,
                             int tokens_per_key, const std::optional<ContiguousRows>& out,
                             const std::string& kernel) {
  Launch launch(q);
  const Tensor scores = launch.output(out, DType::fp32, {q.size(0), block_table.size(1) * cache.size(1)});
  launch.run([&](Stream stream) {
    index_scores(q, weights, {cache, scales}, {block_table, query_starts, kv_lens}, scores,
                 {false, kernel, tokens_per_key}, stream);
  });
  return scores.object;
}

nb::object call_index_top_k(const AlignedRows& q, const Tensor& weights, const Tensor& cache,
                            const ContiguousRows& block_table, const ContiguousRows& query_starts,
                            const ContiguousRows& kv_lens, int top_k, const std::optional<Tensor>& scales,
                            bool positions, int tokens_per_key, const std::optional<ContiguousRows>& out,
                            const std::optional<Tensor>& workspace, const std::string& kernel) {
  // The C++ call reads top_k from the shape of `out`, so the keyword is checked here.
  constexpr const char* function = "index_top_k";
  check_range(function, "top_k", top_k, 1, max_positions);
  if (out && (out->rank == 0 || out->shape[out->rank - 1] != top_k)) {
    fail(function, "out has shape ", list_of(std::span(out->shape).first(out->rank)), ", but top_k is ",
         top_k, '.');
  }
  Launch launch(q);
  const Tensor indices = launch.output(out, DType::int32, {q.size(0), top_k});
  const WorkspaceSource scratch = launch.workspace(workspace);
  launch.run([&](Stream stream) {
    run_index_top_k(q, weights, {cache, scales}, {block_table, query_starts, kv_lens}, indices, scratch,
                    {positions, kernel, tokens_per_key}, stream);
  });
  return indices.object;
}

Plan call_explain(const std::optional<DeviceFacts>& device, const AlignedRows& q, const Tensor& weights,
                  const Tensor& cache, const ContiguousRows& block_table, const ContiguousRows& query_starts,
                  const ContiguousRows& kv_lens, int top_k, const std::optional<Tensor>& scales,
                  bool positions, int tokens_per_key, const std::string& kernel) {
  return explain_index_top_k_on(device ? *device : facts_of(q.device), q, weights, {cache, scales},
                                {block_table, query_starts, kv_lens}, top_k,
                                {positions, kernel, tokens_per_key});
}

const Registration registration([](nb::module_& module) {
  const std::string inputs = "q, weights, cache, block_table, query_starts, kv_lens";
  def(module, "index_scores(" + inputs + ", scales, tokens_per_key, out, kernel) -> torch.Tensor",
      call_index_scores);
  def(module,
      "index_top_k(" + inputs +
          ", top_k, scales, positions, tokens_per_key, out, workspace, kernel) -> torch.Tensor",
      call_index_top_k);
  def(module,
      "explain_index_top_k(device: DeviceFacts | None, " + inputs +
          ", top_k, scales, positions, tokens_per_key, kernel) -> Plan",
      call_explain);
});

}  // namespace
}  // namespace turnout::python
