// The library's own way into its public handles. The Python binding and the tests use it too.
#pragma once

#include "common/moe_call.h"
#include "turnout/moe.h"

namespace turnout {

struct Access {
  static const WeightData& data(const Weight& weight) { return *weight.data_; }
  static const ExpertsData& data(const Experts& experts) { return *experts.data_; }
};

/// `moe` by the float64 reference. All is on the CPU, and `out` is contiguous fp64 [tokens, hidden].
void reference_moe(const TensorView& x, const Experts& experts, const TensorView& ids,
                   const TensorView& gates, const TensorView& out, bool gate_input = false);

/// `route` by the float64 reference, on the CPU.
void reference_route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
                     const RouteOptions& options = {});

/// `explain(...).workspace_bytes` without the description, for callers that allocate on every call.
size_t workspace_bytes(const Experts& experts, int64_t tokens, int top_k, DType dtype,
                       const MoeOptions& options);

/// `explain` for a device that need not be present. It reads no tensor's data.
Plan explain_on(const DeviceFacts& device, const Experts& experts, int64_t tokens, int top_k, DType dtype,
                const MoeOptions& options);

}  // namespace turnout
