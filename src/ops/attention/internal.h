// What the Python binding and the tests call, beyond the public API.
#pragma once

#include <array>
#include <string_view>

#include "ops/access.h"
#include "ops/cache/checks.h"
#include "turnout/attention.h"

namespace turnout {

/// The checked inputs of any kind of attention. It refers to its constructor's arguments.
class AttentionInputs {
 public:
  /// `function` names the call in errors.
  AttentionInputs(const char* function, const TensorView& q, const TensorView& k_cache,
                  const TensorView& v_cache, const PagedBatch& batch, const AttentionOptions& options);
  AttentionInputs(const char* function, const TensorView& q, const NewTokens& tokens,
                  const TensorView& k_cache, const TensorView& v_cache, const PagedBatch& batch,
                  const AttentionOptions& options);
  AttentionInputs(const char* function, const TensorView& q, const TensorView& cache, const PagedBatch& batch,
                  const MlaOptions& options);
  AttentionInputs(const char* function, const TensorView& q, const TensorView& cache,
                  const TensorView& indices, const MlaOptions& options);

  [[nodiscard]] int value_dim() const { return call_.problem.value_dim; }
  void run(const AttentionOutput& out, const WorkspaceSource& workspace, Stream stream);
  /// The device need not be present.
  [[nodiscard]] Plan explain(const DeviceFacts& device) const;
  /// In float64, on the CPU. `out` is contiguous fp64, and needs its `lse`.
  void run_reference(const AttentionOutput& out) const;

 private:
  template <class Options>
  AttentionInputs(const char* function, AttentionKind kind, const TensorView& q, const Options& options);
  void set_cache(const KvCache& cache);
  void set_mla_cache(const TensorView& view, const MlaOptions& options);
  /// Gives a list that has its cache and first position its keys, and makes it the last.
  void set_list(KeyList& list, const NamedView& indices, const NamedView& lengths);
  void set_extra(const TensorView& first_cache, const ExtraKeys& extra);
  void set_batch(const PagedBatch& batch);
  /// Leaves a call of plain attention.
  void write_new_tokens();
  void note(const NamedView& view) { read_.at(read_count_++) = view; }

  Anchor queries_;
  std::string_view kernel_;
  AttentionCall call_;
  /// What no output may overlap.
  std::array<NamedView, 17> read_;
  size_t read_count_ = 0;
};

/// `merge_attention` as `run_reference` would give it.
void reference_merge_attention(const AttentionOutput& first, const AttentionOutput& second,
                               const AttentionOutput& out);

}  // namespace turnout
