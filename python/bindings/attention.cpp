// Attention, the indexer and the cache writes. A call's inputs cross once, to be explained or run.
#include "turnout/attention.h"

#include <algorithm>
#include <string>

#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "binding.h"
#include "ops/access.h"
#include "ops/plan.h"
#include "turnout/cache.h"
#include "turnout/indexer.h"

namespace turnout::python {
namespace {

/// For sizing an output before the call has checked its arguments: 0 if there is no such axis.
std::int64_t size_at(View view, int axis) { return axis < view.rank ? view.shape[axis] : 0; }

WorkspaceSource source_of(Workspace& workspace) {
  return [&workspace](std::size_t bytes) { return workspace.of_size(bytes); };
}

struct PagedInputs {
  TensorView q;
  TensorView k_cache;
  TensorView v_cache;
  PagedBatch batch;
  AttentionOptions options;

  [[nodiscard]] std::int64_t value_dim() const { return size_at(v_cache, 3); }
  [[nodiscard]] Plan explain() const { return explain_attention(q, k_cache, v_cache, batch, options); }
  [[nodiscard]] Plan explain_on(const DeviceFacts& device) const {
    return explain_attention_on(device, q, k_cache, v_cache, batch, options);
  }
  void run(const AttentionOutput& out, const WorkspaceSource& workspace, Stream stream) const {
    run_attention(q, k_cache, v_cache, batch, out, workspace, options, stream);
  }
};

std::int64_t latent_of(View q, const MlaOptions& options) {
  return std::clamp<std::int64_t>(options.latent, 0, size_at(q, 2));
}

struct MlaInputs {
  TensorView q;
  TensorView cache;
  PagedBatch batch;
  MlaOptions options;

  [[nodiscard]] std::int64_t value_dim() const { return latent_of(q, options); }
  [[nodiscard]] Plan explain() const { return explain_mla(q, cache, batch, options); }
  [[nodiscard]] Plan explain_on(const DeviceFacts& device) const {
    return explain_mla_on(device, q, cache, batch, options);
  }
  void run(const AttentionOutput& out, const WorkspaceSource& workspace, Stream stream) const {
    run_mla(q, cache, batch, out, workspace, options, stream);
  }
};

struct SparseMlaInputs {
  TensorView q;
  TensorView cache;
  TensorView indices;
  MlaOptions options;

  [[nodiscard]] std::int64_t value_dim() const { return latent_of(q, options); }
  [[nodiscard]] Plan explain() const { return explain_sparse_mla(q, cache, indices, options); }
  [[nodiscard]] Plan explain_on(const DeviceFacts& device) const {
    return explain_sparse_mla_on(device, q, cache, indices, options);
  }
  void run(const AttentionOutput& out, const WorkspaceSource& workspace, Stream stream) const {
    run_sparse_mla(q, cache, indices, out, workspace, options, stream);
  }
};

template <class Inputs, class... Fields>
void bind_inputs(nb::module_& module, const char* name) {
  nb::class_<Inputs>(module, name)
      .def(nb::init<const Fields&...>())
      .def("value_dim", &Inputs::value_dim)
      .def("explain", &Inputs::explain)
      .def("explain_on", &Inputs::explain_on)
      .def(
          "run",
          [](const Inputs& in, View out, OptionalView lse, nb::handle workspace) {
            Workspace scratch(workspace, in.q.device);
            run_on(in.q.device, [&](Stream stream) { in.run({out, lse}, source_of(scratch), stream); });
          },
          nb::arg(), nb::arg().none(), nb::arg().none());
}

struct IndexerInputs {
  TensorView q;
  TensorView weights;
  IndexCache cache;
  PagedBatch batch;
  IndexerOptions options;
};

void bind_indexer(nb::module_& module) {
  using In = const IndexerInputs&;
  nb::class_<IndexerInputs>(module, "IndexerInputs")
      .def("__init__",
           [](IndexerInputs* self, View q, View weights, View keys, OptionalView scales,
              const PagedBatch& batch, bool positions, const std::string& kernel) {
             new (self) IndexerInputs{q, weights, {keys, scales}, batch, {positions, kernel}};
           })
      .def("max_keys", [](In in) { return size_at(in.batch.block_table, 1) * size_at(in.cache.keys, 1); })
      .def("explain",
           [](In in, int top_k) {
             return explain_index_top_k(in.q, in.weights, in.cache, in.batch, top_k, in.options);
           })
      .def("explain_on",
           [](In in, const DeviceFacts& device, int top_k) {
             return explain_index_top_k_on(device, in.q, in.weights, in.cache, in.batch, top_k, in.options);
           })
      .def("scores",
           [](In in, View out) {
             run_on(in.q.device, [&](Stream stream) {
               index_scores(in.q, in.weights, in.cache, in.batch, out, in.options, stream);
             });
           })
      .def(
          "top_k",
          [](In in, View out, nb::handle workspace) {
            Workspace scratch(workspace, in.q.device);
            run_on(in.q.device, [&](Stream stream) {
              run_index_top_k(in.q, in.weights, in.cache, in.batch, out, source_of(scratch), in.options,
                              stream);
            });
          },
          nb::arg(), nb::arg().none());
  module.def("indexer_kernel_names",
             [](const DeviceFacts& device) { return names_in(kernel_table(IndexerProblem{}, device)); });
}

void bind_cache_writes(nb::module_& module) {
  module.def("write_kv_cache", [](View k, View v, View k_cache, View v_cache, View slots,
                                  OptionalView k_scale, OptionalView v_scale) {
    run_on(k.device,
           [&](Stream stream) { write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale, stream); });
  });
  module.def("write_mla_cache", [](View latent, View rope, View cache, View slots, OptionalView cache_scale) {
    run_on(latent.device,
           [&](Stream stream) { write_mla_cache(latent, rope, cache, slots, cache_scale, stream); });
  });
  module.def("write_index_cache",
             [](View keys, View cache, OptionalView scales, View slots, bool round_scales) {
               run_on(keys.device, [&](Stream stream) {
                 write_index_cache(keys, {cache, scales}, slots, round_scales, stream);
               });
             });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<PagedBatch>(module, "PagedBatch").def(nb::init<View, View, View, OptionalView>());
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def(nb::init<float, int, float, OptionalView, OptionalView, OptionalView, const std::string&>());
  nb::class_<MlaOptions>(module, "MlaOptions")
      .def(nb::init<float, int, OptionalView, OptionalView, const std::string&>());
  bind_inputs<PagedInputs, TensorView, TensorView, TensorView, PagedBatch, AttentionOptions>(module,
                                                                                             "PagedInputs");
  bind_inputs<MlaInputs, TensorView, TensorView, PagedBatch, MlaOptions>(module, "MlaInputs");
  bind_inputs<SparseMlaInputs, TensorView, TensorView, TensorView, MlaOptions>(module, "SparseMlaInputs");
  module.def("attention_kernel_names",
             [](const DeviceFacts& device) { return names_in(kernel_table(AttentionProblem{}, device)); });
  module.def("merge_attention",
             [](View first, View first_lse, View second, View second_lse, View out, View lse) {
               run_on(first.device, [&](Stream stream) {
                 merge_attention({first, first_lse}, {second, second_lse}, {out, lse}, stream);
               });
             });
  bind_indexer(module);
  bind_cache_writes(module);
}

}  // namespace turnout::python
