// The library's own way into its public handles. The Python binding and the tests use it too.
#pragma once

#include <functional>
#include <list>

#include "base/calls/moe.h"
#include "base/checks.h"
#include "turnout/moe.h"

namespace turnout {

/// The tensors of an `Experts`, which no output of a call may overlap.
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

/// Gives a workspace for a plan that needs this many bytes. A caller that allocates on every call would
/// otherwise check and plan twice.
using WorkspaceSource = std::function<TensorView(size_t bytes)>;

inline WorkspaceSource always(const TensorView& workspace) {
  return [&workspace](size_t /*bytes*/) { return workspace; };
}

}  // namespace turnout
