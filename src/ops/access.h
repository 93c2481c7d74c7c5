// The library's own way into its public handles. The Python binding and the tests use it too.
#pragma once

#include <functional>
#include <list>

#include "base/calls/moe.h"
#include "base/checks.h"
#include "turnout/cache.h"
#include "turnout/moe.h"

namespace turnout {

/// Those of an `Experts`, which no output of a call may overlap.
class BorrowedTensors {
 public:
  void add(const char* name, const std::optional<TensorView>& view) {
    if (view) named_.emplace_back(name, views_.emplace_back(*view));
  }
  [[nodiscard]] std::span<const NamedView> all() const { return named_; }

 private:
  std::list<TensorView> views_;
  std::vector<NamedView> named_;
};

struct Access {
  static const WeightData& data(const Weight& weight) { return *weight.data_; }
  static const ExpertsData& data(const Experts& experts) { return *experts.data_; }
  /// The values, then any scales.
  static std::span<const TensorView> tensors(const Weight& weight) { return weight.tensors_; }
  static std::span<const NamedView> tensors(const Experts& experts) { return experts.tensors_->all(); }
};

/// `explain(...).workspace_bytes` without the description, for callers that allocate on every call.
size_t workspace_bytes(const Experts& experts, int64_t tokens, int top_k, DType dtype,
                       const MoeOptions& options);

/// `explain` for a device that need not be present. It reads no tensor's data.
Plan explain_on(const DeviceFacts& device, const Experts& experts, int64_t tokens, int top_k, DType dtype,
                const MoeOptions& options);

/// Gives a workspace for a plan that needs this many bytes.
using WorkspaceSource = std::function<TensorView(size_t bytes)>;

inline WorkspaceSource always(const TensorView& workspace) {
  return [&workspace](size_t /*bytes*/) { return workspace; };
}

/// Each operation for callers that allocate on every call, who would otherwise check and plan twice.
void run_attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                   const PagedBatch& batch, const AttentionOutput& out, const WorkspaceSource& workspace,
                   const AttentionOptions& options, Stream stream);
void run_mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch,
             const AttentionOutput& out, const WorkspaceSource& workspace, const MlaOptions& options,
             Stream stream);
void run_sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                    const AttentionOutput& out, const WorkspaceSource& workspace, const MlaOptions& options,
                    Stream stream);
void run_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                     const PagedBatch& batch, const TensorView& out, const WorkspaceSource& workspace,
                     const IndexerOptions& options, Stream stream);

/// Each `explain_...` for a device that need not be present.
Plan explain_attention_on(const DeviceFacts& device, const TensorView& q, const TensorView& k_cache,
                          const TensorView& v_cache, const PagedBatch& batch,
                          const AttentionOptions& options);
Plan explain_mla_on(const DeviceFacts& device, const TensorView& q, const TensorView& cache,
                    const PagedBatch& batch, const MlaOptions& options);
Plan explain_sparse_mla_on(const DeviceFacts& device, const TensorView& q, const TensorView& cache,
                           const TensorView& indices, const MlaOptions& options);
Plan explain_index_top_k_on(const DeviceFacts& device, const TensorView& q, const TensorView& weights,
                            const IndexCache& cache, const PagedBatch& batch, int top_k,
                            const IndexerOptions& options);

}  // namespace turnout
