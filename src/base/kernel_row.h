// What a kernel must offer to stand in a kernel table.
#pragma once

#include <string>
#include <string_view>

#include "base/device_facts.h"
#include "base/workspace.h"

namespace turnout {

/// One row of a kernel table. All but `run` are pure host functions.
template <class Problem, class Call>
struct KernelRow {
  const char* name;
  /// Why the kernel cannot run this problem, or null if it can.
  const char* (*refuses)(const Problem&, const DeviceFacts&);
  /// Why a later row would be faster, or null. Must not depend on the batch under `batch_invariant`.
  const char* (*defers)(const Problem&, const DeviceFacts&);
  /// Adds the kernel's regions. Their total must not shrink as `tokens` grows.
  void (*lay_out)(const Problem&, const DeviceFacts&, WorkspaceLayout&);
  /// The steps it takes, for `explain`.
  std::string (*describe)(const Problem&, const DeviceFacts&);
  void (*run)(const Call&);
  /// A second name, shared by several rows. Forcing it leaves the choice among them to the plan.
  const char* family = nullptr;

  /// Whether `kernel=forced` allows this row.
  [[nodiscard]] bool is_called(std::string_view forced) const {
    return forced.empty() || forced == name || (family != nullptr && forced == family);
  }
};

/// The `refuses` or `defers` of a kernel that has no reason to.
template <class Problem>
const char* never(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return nullptr;
}

}  // namespace turnout
