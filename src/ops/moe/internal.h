// What the Python binding and the tests call, beyond the public API.
#pragma once

#include <functional>

#include "base/device_facts.h"
#include "ops/access.h"
#include "turnout/norm.h"

namespace turnout {

/// `moe` and `moe_from_logits`, with a workspace that is asked for once the plan is known.
void run_moe(const TensorView& x, const Experts& experts, const TensorView& ids, const TensorView& gates,
             const TensorView& out, const WorkspaceSource& workspace, const MoeOptions& options,
             Stream stream);
void run_moe_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                         const TensorView& out, const WorkspaceSource& workspace,
                         const RouteOptions& route_options, const MoeOptions& options, Stream stream);

/// `linear` with a norm, whose `normed` and output are a MoE layer's x and logits.
struct RouterInputs {
  const TensorView& x;
  /// Without `pending`.
  Norm norm;
  /// [experts, hidden], ready as under `weight_ready`.
  const TensorView& weight;
  std::optional<TensorView> bias;
  /// One expert, whose output is added to the routed ones'.
  std::optional<Experts> shared;
  /// Empty, or called between the router's launch and the experts'. What it launches may read the norm's
  /// result.
  std::function<void()> after_router;
};

/// That `linear`, and then `moe_from_logits`. Returns false, and has done nothing, unless the plan's kernel
/// fuses the two. Turnout's own layers use it.
bool try_router_and_moe(const RouterInputs& inputs, const TensorView& normed, const Experts& experts,
                        const TensorView& logits, int top_k, const TensorView& out,
                        const WorkspaceSource& workspace, const RouteOptions& route_options,
                        const MoeOptions& options, Stream stream);

/// `explain` for a device that need not be present. It reads no tensor's data.
Plan explain_on(const DeviceFacts& device, const Experts& experts, int64_t tokens, int top_k, DType dtype,
                const MoeOptions& options);

/// `moe` by the float64 reference. All is on the CPU, and `out` is contiguous fp64 [tokens, hidden].
void reference_moe(const TensorView& x, const Experts& experts, const TensorView& ids,
                   const TensorView& gates, const TensorView& out, const MoeOptions& options = {});

}  // namespace turnout
