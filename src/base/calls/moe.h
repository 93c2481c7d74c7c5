// A validated MoE call.
#pragma once

#include <functional>
#include "base/calls/norm.h"
#include "base/calls/route.h"
#include "base/experts_data.h"
#include "base/kernel_row.h"
#include "base/token_rows.h"
#include "turnout/moe.h"

namespace turnout {

/// All that a plan may know of a call. It inherits the options, so a new one reaches every kernel by itself.
struct MoeProblem : MoeOptions {
  const ExpertsData* experts = nullptr;
  int tokens = 0;
  int top_k = 0;
  DType dtype = DType::bf16;
  /// One more expert, which every token takes with a gate of 1. Only a call with a `RouterProduct` has one.
  const ExpertsData* shared = nullptr;

  [[nodiscard]] int slots() const { return tokens * top_k; }
  /// Room for the router's choices, before any kernel's regions, so that one plan serves `moe_from_logits`
  /// too.
  void lay_out_common(WorkspaceLayout& layout) const {
    layout.add<int32_t>(Region::ids, slots());
    layout.add<float>(Region::gates, slots());
  }
};

/// The first step of some calls: the norm whose `out` is the call's x, and the product that gives its logits.
struct RouterProduct {
  NormCall norm;
  /// A row for each expert. No earlier kernel that still runs writes them.
  TokenRows weight;
  /// Row 0 holds one for each expert. It may be absent.
  Array2d bias;
};

/// `problem.tokens` is at least 1. `out` may be `x`.
struct MoeCall : PlannedCall {
  MoeProblem problem;
  TokenRows x;
  TokenRows out;
  /// If not null, the kernel routes first, and `choices` is room in the workspace for the result.
  const Router* router = nullptr;
  Choices choices;
  /// Null, unless the kernel's row fuses that step.
  const RouterProduct* router_product = nullptr;
  /// Null, or the caller's launches that come between that step and the experts.
  const std::function<void()>* after_router = nullptr;

  [[nodiscard]] RouteCall route_call() const { return {*router, problem.tokens, choices, stream}; }
};

using MoeKernel = KernelRow<MoeProblem, MoeCall>;

namespace cpu {
std::span<const MoeKernel> moe_kernels();
}
namespace gpu {
std::span<const MoeKernel> moe_kernels();
}
inline auto kernel_table(const MoeProblem& /*problem*/, const DeviceFacts& device) {
  return device.is_gpu ? gpu::moe_kernels() : cpu::moe_kernels();
}

namespace reference {
/// Writes contiguous [tokens, hidden] to `out`. Only 8-bit inputs are quantised; nothing else is rounded.
void moe(const MoeProblem& problem, TokenRows x, const Choices& choices, double* out);
}  // namespace reference

}  // namespace turnout
