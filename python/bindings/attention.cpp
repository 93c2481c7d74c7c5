#include <cmath>
#include <functional>
#include <limits>

#include "binding.h"
#include "ops/attention/internal.h"
#include "ops/plan.h"

namespace turnout::python {
namespace {

using OptionalTensor = const std::optional<Tensor>&;
using Outputs = std::pair<std::optional<AlignedRows>, std::optional<Tensor>>;

/// Whether to run or to explain. The checked inputs refer to their caller's arguments, so they are handed to
/// `use` and not returned.
struct Request {
  const char* function;
  bool batch_invariant;
  const std::string& kernel;
  std::function<nb::object(const Tensor& q, AttentionInputs inputs)> use;
};

/// C++ spells None as 0, which a caller must not reach by accident or by underflow.
template <class Number>
Number or_zero(const char* name, std::optional<Number> value) {
  if (value && std::abs(static_cast<double>(*value)) < std::numeric_limits<float>::min()) {
    throw Error(Error::Kind::value, join(name, " is ", nb::str(nb::cast(*value)).c_str(),
                                         "; expected a positive number, or None."));
  }
  return value.value_or(0);
}

AttentionOptions options_of(const Request& request, float scale, std::optional<int> window,
                            OptionalTensor sinks, std::optional<double> softcap, OptionalTensor k_scale,
                            OptionalTensor v_scale, bool causal) {
  return {scale,
          or_zero("window", window),
          static_cast<float>(or_zero("softcap", softcap)),
          sinks,
          k_scale,
          v_scale,
          request.kernel,
          causal,
          request.batch_invariant};
}

nb::object paged_inputs(const Request& request, const AlignedRows& q, const Tensor& k_cache,
                        const Tensor& v_cache, const ContiguousRows& block_table,
                        const ContiguousRows& query_starts, const ContiguousRows& kv_lens, float scale,
                        std::optional<int> window, OptionalTensor sinks, std::optional<double> softcap,
                        OptionalTensor k_scale, OptionalTensor v_scale,
                        const std::optional<ContiguousRows>& page_starts, bool causal) {
  const PagedBatch batch{block_table, query_starts, kv_lens, page_starts};
  const AttentionOptions options =
      options_of(request, scale, window, sinks, softcap, k_scale, v_scale, causal);
  return request.use(q, {request.function, q, k_cache, v_cache, batch, options});
}

nb::object rope_inputs(const Request& request, const AlignedRows& q, const AlignedRows& k,
                       const AlignedRows& v, const Tensor& k_cache, const Tensor& v_cache,
                       const Tensor& slots, const ContiguousRows& block_table,
                       const ContiguousRows& query_starts, const ContiguousRows& kv_lens,
                       const AlignedRows& cos_sin, float scale, OptionalTensor positions, bool interleaved,
                       const std::optional<AlignedRows>& q_norm, const std::optional<AlignedRows>& k_norm,
                       float epsilon, std::optional<int> window, OptionalTensor sinks,
                       std::optional<double> softcap, OptionalTensor k_scale, OptionalTensor v_scale) {
  const NewTokens tokens{k, v, slots, {cos_sin, positions, interleaved}, q_norm, k_norm, epsilon};
  const PagedBatch batch{block_table, query_starts, kv_lens};
  const AttentionOptions options = options_of(request, scale, window, sinks, softcap, k_scale, v_scale, true);
  return request.use(q, {request.function, q, tokens, k_cache, v_cache, batch, options});
}

nb::object mla_inputs(const Request& request, const AlignedRows& q, const Tensor& cache,
                      const ContiguousRows& block_table, const ContiguousRows& query_starts,
                      const ContiguousRows& kv_lens, float scale, int latent, OptionalTensor sinks,
                      OptionalTensor cache_scale, const std::optional<ContiguousRows>& page_starts,
                      const std::optional<AlignedRows>& q_rope) {
  const PagedBatch batch{block_table, query_starts, kv_lens, page_starts};
  MlaOptions options{scale, latent, sinks, cache_scale, request.kernel, q_rope};
  options.batch_invariant = request.batch_invariant;
  return request.use(q, {request.function, q, cache, batch, options});
}

nb::object sparse_mla_inputs(const Request& request, const AlignedRows& q, const Tensor& cache,
                             const ContiguousRows& indices, float scale, int latent, OptionalTensor sinks,
                             OptionalTensor cache_scale, const std::optional<AlignedRows>& q_rope,
                             const std::optional<ContiguousRows>& lengths, OptionalTensor extra_cache,
                             const std::optional<ContiguousRows>& extra_indices,
                             const std::optional<ContiguousRows>& extra_lengths) {
  MlaOptions options{scale, latent, sinks, cache_scale, request.kernel, q_rope, lengths};
  options.batch_invariant = request.batch_invariant;
  if (extra_cache && extra_indices) {
    options.extra = ExtraKeys{*extra_cache, *extra_indices, extra_lengths};
  } else if (extra_cache || extra_indices || extra_lengths) {
    fail(request.function, extra_cache ? "extra_indices" : "extra_cache",
         " is None; expected both extra_cache and extra_indices, or neither and no extra_lengths.");
  }
  return request.use(q, {request.function, q, cache, indices, options});
}

/// The operation sees only the copy of an `out` whose rows are not aligned, so it cannot check this itself.
void check_out_apart_from_lse(const char* function, const Outputs& given) {
  const auto& [out, lse] = given;
  if (out && out->copy && lse)
    check_apart(function, {{"out", tensor_of("out", out->object)}}, {{"lse", *lse}});
}

Outputs outputs_of(nb::handle out, bool return_lse) {
  using Values = Outputs::first_type;
  if (nb::isinstance<nb::tuple>(out) || nb::isinstance<nb::list>(out)) {
    if (return_lse) return pair_of<Values, Outputs::second_type>("out", out, "(out, lse)", "out", "lse");
    throw Error(Error::Kind::type,
                join("out is of type ", nb::type_name(out.type()).c_str(),
                     "; expected a torch.Tensor, or with return_lse=True a pair (out, lse)."));
  }
  return {Parameter<Values>::from("out", out), std::nullopt};
}

nb::object attend(const Tensor& q, AttentionInputs& inputs, nb::handle out, OptionalTensor workspace,
                  bool return_lse) {
  const Outputs given = outputs_of(out, return_lse);
  check_out_apart_from_lse("attention", given);
  Launch launch(q);
  const Tensor values = launch.output(given.first, q.dtype, {q.size(0), q.size(1), inputs.value_dim()});
  std::optional<Tensor> lse;
  if (return_lse) lse = launch.output(given.second, DType::fp32, {q.size(0), q.size(1)});
  const WorkspaceSource scratch = launch.workspace(workspace);
  launch.run([&](Stream stream) { inputs.run({values, lse}, scratch, stream); });
  return lse ? nb::make_tuple(values.object, lse->object) : values.object;
}

/// Defines an operation and its `explain_...`. `names` are those of the parameters that they share.
template <class... Inputs>
void def_with_explain(nb::module_& module, const std::string& name, const char* names,
                      nb::object (*with_inputs)(const Request&, Inputs...)) {
  const std::string explain_name = "explain_" + name;
  def(module,
      join(name, '(', names,
           ", out, workspace, return_lse, batch_invariant, kernel) -> "
           "torch.Tensor | tuple[torch.Tensor, torch.Tensor]"),
      [=](Inputs... given, nb::handle out, OptionalTensor workspace, bool return_lse, bool batch_invariant,
          const std::string& kernel) {
        const auto run = [&](const Tensor& q, AttentionInputs inputs) {
          return attend(q, inputs, out, workspace, return_lse);
        };
        return with_inputs({name.c_str(), batch_invariant, kernel, std::ref(run)}, given...);
      });
  def(module,
      join(explain_name, "(device: DeviceFacts | None, ", names, ", batch_invariant, kernel) -> Plan"),
      [=](const std::optional<DeviceFacts>& device, Inputs... given, bool batch_invariant,
          const std::string& kernel) {
        const auto explain = [&](const Tensor& q, const AttentionInputs& inputs) {
          return nb::cast(inputs.explain(device ? *device : facts_of(q.device)));
        };
        return with_inputs({explain_name.c_str(), batch_invariant, kernel, explain}, given...);
      });
}

nb::object call_merge(nb::handle first_pair, nb::handle second_pair, nb::handle out) {
  const auto first = pair_of<AlignedRows, Tensor>("first", first_pair, "(out, lse)", "first[0]", "first[1]");
  const auto second =
      pair_of<AlignedRows, Tensor>("second", second_pair, "(out, lse)", "second[0]", "second[1]");
  Outputs given;
  if (!out.is_none()) given = pair_of<AlignedRows, Tensor>("out", out, "(out, lse)", "out", "lse");
  check_out_apart_from_lse("merge_attention", given);
  const Tensor& like = first.first;
  Launch launch(like);
  const Tensor values = launch.output(given.first, like.dtype, {like.size(0), like.size(1), like.size(2)});
  const Tensor lse = launch.output(given.second, DType::fp32, {like.size(0), like.size(1)});
  launch.run([&](Stream stream) {
    merge_attention({first.first, first.second}, {second.first, second.second}, {values, lse}, stream);
  });
  return nb::make_tuple(values.object, lse.object);
}

const Registration registration([](nb::module_& module) {
  def_with_explain(
      module, "attention",
      "q, k_cache, v_cache, block_table, query_starts, kv_lens, scale, window, sinks, softcap, k_scale, "
      "v_scale, page_starts, causal",
      paged_inputs);
  def_with_explain(
      module, "rope_attention",
      "q, k, v, k_cache, v_cache, slots, block_table, query_starts, kv_lens, cos_sin, scale, "
      "positions, interleaved, q_norm, k_norm, epsilon, window, sinks, softcap, k_scale, v_scale",
      rope_inputs);
  def_with_explain(
      module, "mla",
      "q, cache, block_table, query_starts, kv_lens, scale, latent, sinks, cache_scale, page_starts, q_rope",
      mla_inputs);
  def_with_explain(module, "sparse_mla",
                   "q, cache, indices, scale, latent, sinks, cache_scale, q_rope, lengths, extra_cache, "
                   "extra_indices, extra_lengths",
                   sparse_mla_inputs);
  def(module, "merge_attention(first, second, out) -> tuple[torch.Tensor, torch.Tensor]", call_merge);
});

}  // namespace
}  // namespace turnout::python
