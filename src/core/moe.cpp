#include "turnout/moe.h"

#include "core/access.h"
#include "core/checks.h"
#include "core/plan.h"
#include "core/router.h"
#include "gpu/gpu.h"
#include "reference/reference.h"

namespace turnout {
namespace {

constexpr int vector_bytes = 16;

TokenRows input_rows(const char* function, const TensorView& x, const Experts& experts) {
  Argument(function, "x", x)
      .dtype({DType::bf16, DType::fp16})
      .shape({"tokens", experts.hidden()},
             x.rank > 2 ? "Flatten the batch into tokens, or the heads before the output projection." : "")
      .on(experts.device(), "experts")
      .contiguous_rows()
      .aligned(vector_bytes);
  if (x.shape[0] > 1)
    check_range(function, "the row stride of x", x.strides[0], 0, max_row_span / 2 / (x.shape[0] - 1));
  return {static_cast<uint16_t*>(x.data), x.strides[0]};
}

TokenRows output_rows(const char* function, const TensorView& out, const TensorView& x) {
  Argument(function, "out", out)
      .dtype({x.dtype})
      .shape({x.shape[0], x.shape[1]})
      .on(x.device, "x")
      .contiguous_rows()
      .aligned(vector_bytes)
      .writable();
  return {static_cast<uint16_t*>(out.data), out.strides[0]};
}

Choices choices_of(const char* function, const TensorView& ids, const TensorView& gates,
                   const TensorView& x) {
  return {Argument(function, "ids", ids)
              .dtype({DType::int32, DType::int64})
              .shape({x.shape[0], "top_k"})
              .on(x.device, "x")
              .array(),
          Argument(function, "gates", gates)
              .floating()
              .shape({x.shape[0], ids.shape[1]})
              .on(x.device, "x")
              .array()};
}

uint8_t* workspace_of(const char* function, const TensorView& workspace, size_t needed, Device device) {
  const Argument argument(function, "workspace", workspace);
  // No tokens need no memory, so a default view will do.
  if (needed == 0 && workspace.data == nullptr) return nullptr;
  argument.dtype({DType::uint8}).shape({"bytes"}).on(device, "x").contiguous_rows().aligned(vector_bytes);
  if (static_cast<size_t>(workspace.shape[0]) < needed) {
    fail(function, "workspace has ", workspace.shape[0], " bytes; expected at least ", needed,
         ". Size it by explain(...).workspace_bytes, with the same options.");
  }
  return static_cast<uint8_t*>(workspace.data);
}

void check_apart(const char* function, const MoeCall& call, const char* name, TokenRows rows) {
  const auto begin = reinterpret_cast<uintptr_t>(rows.data);
  const auto end =
      reinterpret_cast<uintptr_t>(rows.row(call.problem.tokens - 1) + call.problem.experts->hidden);
  const auto workspace = reinterpret_cast<uintptr_t>(call.workspace);
  if (workspace < end && begin < workspace + call.layout.bytes()) {
    fail(function, "workspace overlaps ", name, "; expected memory of its own.");
  }
}

/// Finishes the checks of a call whose `x` and routing are set, then plans and runs it.
void run(const char* function, MoeCall& call, const TensorView& x, const Experts& experts, int64_t top_k,
         const TensorView& out, const TensorView& workspace, const MoeOptions& options) {
  call.out = output_rows(function, out, x);
  call.problem = make_problem(function, experts, x.shape[0], top_k, x.dtype, options);
  call.device = facts_of(x.device);
  const MoePlan plan = plan_moe(function, call.problem, call.device, options.kernel);
  call.workspace = workspace_of(function, workspace, plan.workspace_bytes, x.device);
  call.layout = plan.layout;
  if (call.problem.tokens == 0) return;
  check_apart(function, call, "x", call.x);
  check_apart(function, call, "out", call.out);
  if (call.router != nullptr) {
    call.choices = {{call.region<void>(Region::ids), DType::int32, top_k, 1},
                    {call.region<void>(Region::gates), DType::fp32, top_k, 1}};
  }
  if (x.device.is_cpu()) {
    plan.kernel->run(call);
  } else {
    const gpu::DeviceScope scope(x.device);
    plan.kernel->run(call);
  }
}

}  // namespace

void moe(const TensorView& x, const Experts& experts, const TensorView& ids, const TensorView& gates,
         const TensorView& out, const TensorView& workspace, const MoeOptions& options, Stream stream) {
  constexpr const char* function = "moe";
  MoeCall call;
  call.stream = stream;
  call.x = input_rows(function, x, experts);
  call.choices = choices_of(function, ids, gates, x);
  check_range(function, "top_k, the second size of ids,", ids.shape[1], 1, max_top_k);
  run(function, call, x, experts, ids.shape[1], out, workspace, options);
}

void moe_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                     const TensorView& out, const TensorView& workspace, const RouteOptions& route_options,
                     const MoeOptions& options, Stream stream) {
  constexpr const char* function = "moe_from_logits";
  MoeCall call;
  call.stream = stream;
  call.x = input_rows(function, x, experts);
  Argument(function, "logits", logits).shape({x.shape[0], experts.global_experts()}).on(x.device, "x");
  const Router router = make_router(function, logits, top_k, route_options);
  call.router = &router;
  run(function, call, x, experts, top_k, out, workspace, options);
}

void reference_moe(const TensorView& x, const Experts& experts, const TensorView& ids,
                   const TensorView& gates, const TensorView& out, bool gate_input) {
  constexpr const char* function = "reference_moe";
  const TokenRows rows = input_rows(function, x, experts);
  Argument(function, "x", x).on(Device::cpu(), "the reference");
  const Choices choices = choices_of(function, ids, gates, x);
  Argument(function, "out", out)
      .dtype({DType::fp64})
      .shape({x.shape[0], x.shape[1]})
      .on(x.device, "x")
      .contiguous_rows();
  if (x.shape[0] > 1 && out.strides[0] != out.shape[1]) {
    fail(function, "out has a row stride of ", out.strides[0], "; expected ", out.shape[1], '.');
  }
  MoeOptions options;
  options.gate_input = gate_input;
  reference::moe(make_problem(function, experts, x.shape[0], ids.shape[1], x.dtype, options), rows, choices,
                 static_cast<double*>(out.data));
}

}  // namespace turnout
