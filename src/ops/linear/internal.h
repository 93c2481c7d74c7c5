// What the Python binding and the tests call, beyond the public API.
#pragma once

#include "base/calls/linear.h"
#include "ops/access.h"
#include "turnout/linear.h"

namespace turnout {

/// The checked inputs of `linear`. It refers to its constructor's arguments.
class LinearInputs {
 public:
  /// `function` names the call in errors.
  LinearInputs(const char* function, const TensorView& x, const Weight& weight, const LinearOptions& options);

  void run(const TensorView& out, const WorkspaceSource& workspace, Stream stream);
  /// The device need not be present.
  [[nodiscard]] Plan explain(const DeviceFacts& device) const;
  /// In float64, on the CPU. `out` is contiguous fp64, and nothing else is written.
  void run_reference(const TensorView& out) const;

 private:
  void check_x() const;
  void set_step();
  void set_bias();
  void check_overlaps(const TensorView& out, const TensorView& workspace) const;
  [[nodiscard]] bool norm_is_in_place() const;
  /// Leaves a call with no input step.
  void run_step();

  Anchor x_;
  const Weight& weight_;
  const LinearOptions& options_;
  LinearCall call_;
};

}  // namespace turnout
