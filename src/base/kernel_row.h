// The rows of a kernel table, and what a plan gives the row that it chooses.
//
// An operation with a table overloads `kernel_table(problem, device)`, which gives a back end's rows, best
// first. If a larger batch can move the choice to an earlier row, the two must share a layout.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/device_facts.h"
#include "base/workspace.h"
#include "turnout/tensor.h"

namespace turnout {

struct PlannedCall {
  DeviceFacts device;
  uint8_t* workspace = nullptr;
  WorkspaceLayout layout;
  Stream stream = nullptr;

  template <class T>
  [[nodiscard]] T* region(Region which) const {
    return reinterpret_cast<T*>(workspace + layout.offset(which));
  }
};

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
  /// Whether `run` also does the small step that some calls have before it, such as a norm. Null: never.
  bool (*fuses_first_step)(const Problem&) = nullptr;

  [[nodiscard]] bool fuses(const Problem& problem) const {
    return fuses_first_step != nullptr && fuses_first_step(problem);
  }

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
