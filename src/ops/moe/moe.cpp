#include "turnout/moe.h"

#include "base/checks.h"
#include "ops/explain.h"
#include "ops/moe/internal.h"
#include "ops/norm/internal.h"
#include "ops/route/internal.h"

namespace turnout {

static std::string problem_text(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  return join(
      "problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.dtype), ", top-",
      problem.top_k, " of ", experts.map.global_count, " experts, hidden ", experts.hidden, ", intermediate ",
      experts.intermediate, "\nweights:   gate_up ", name_of(experts.gate_up), ", down ",
      name_of(experts.down),
      experts.quantizes_inputs() ? join(", with ", name_of(experts.input_precision), " inputs\n") : "\n");
}

namespace {

TokenRows input_rows(const char* function, const TensorView& x, const Experts& experts) {
  const TokenRows rows = token_rows(
      Argument(function, "x", x)
          .dtype({DType::bf16, DType::fp16})
          .shape(
              {"tokens", experts.hidden()},
              x.rank > 2 ? "Flatten the batch into tokens, or the heads before the output projection." : "")
          .on(experts.device(), "experts"));
  if (x.shape[0] > 1)
    check_range(function, "the row stride of x", x.strides[0], 0, max_x_bytes / 2 / (x.shape[0] - 1));
  return rows;
}

TokenRows output_rows(const char* function, const TensorView& out, const TensorView& x) {
  return token_rows(Argument(function, "out", out)
                        .dtype({x.dtype})
                        .shape({x.shape[0], x.shape[1]})
                        .on(x.device, "x")
                        .vector_rows()
                        .writable());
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

MoeProblem make_problem(const char* function, const Experts& experts, int64_t tokens, int64_t top_k,
                        DType dtype, const MoeOptions& options, const Experts* shared = nullptr) {
  check_range(function, "top_k", top_k, 1, max_top_k);
  check_range(function, "tokens", tokens, 0, max_slots / top_k);
  if (dtype != DType::bf16 && dtype != DType::fp16) {
    throw Error(Error::Kind::type,
                join(function, ": dtype is ", name_of(dtype), "; expected bfloat16 or float16."));
  }
  return {options,
          &Access::data(experts),
          static_cast<int>(tokens),
          static_cast<int>(top_k),
          dtype,
          shared != nullptr ? &Access::data(*shared) : nullptr};
}

/// Finishes the checks of a call whose `x` and routing are set, then plans and runs it.
void run(const char* function, MoeCall& call, const TensorView& x, const Experts& experts, int64_t top_k,
         const TensorView& out, const WorkspaceSource& workspace, const MoeOptions& options,
         std::initializer_list<NamedView> routing, const Experts* shared = nullptr) {
  call.out = output_rows(function, out, x);
  call.problem = make_problem(function, experts, x.shape[0], top_k, x.dtype, options, shared);
  const auto [kernel, scratch] = plan_call(call, {function, "x", x}, options.kernel, workspace, "explain");
  if (call.problem.tokens == 0) return;
  check_same_or_apart(function, {"out", out}, {"x", x});
  check_apart(function, {{"workspace", scratch}}, {{"x", x}});
  check_apart(function, {{"workspace", scratch}, {"out", out}}, routing);
  check_apart(function, {{"workspace", scratch}, {"out", out}}, Access::tensors(experts));
  if (shared != nullptr)
    check_apart(function, {{"workspace", scratch}, {"out", out}}, Access::tensors(*shared));
  if (call.router != nullptr) {
    call.choices = {{call.region<void>(Region::ids), DType::int32, top_k, 1},
                    {call.region<void>(Region::gates), DType::fp32, top_k, 1}};
  }
  run_on(x.device, kernel->run, call);
}

}  // namespace

void run_moe(const TensorView& x, const Experts& experts, const TensorView& ids, const TensorView& gates,
             const TensorView& out, const WorkspaceSource& workspace, const MoeOptions& options,
             Stream stream) {
  constexpr const char* function = "moe";
  MoeCall call;
  call.stream = stream;
  call.x = input_rows(function, x, experts);
  call.choices = choices_of(function, ids, gates, x);
  check_range(function, "top_k, the second size of ids,", ids.shape[1], 1, max_top_k);
  run(function, call, x, experts, ids.shape[1], out, workspace, options, {{"ids", ids}, {"gates", gates}});
}

static void run_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                            const TensorView& out, const WorkspaceSource& workspace,
                            const RouteOptions& route_options, const MoeOptions& options, Stream stream,
                            const RouterProduct* product = nullptr,
                            const std::function<void()>* after_router = nullptr,
                            const Experts* shared = nullptr) {
  constexpr const char* function = "moe_from_logits";
  MoeCall call;
  call.stream = stream;
  call.x = input_rows(function, x, experts);
  Argument(function, "logits", logits).shape({x.shape[0], experts.global_experts()}).on(x.device, "x");
  const Router router = make_router(function, logits, top_k, route_options);
  call.router = &router;
  call.router_product = product;
  call.after_router = after_router;
  run(function, call, x, experts, top_k, out, workspace, options,
      {{"logits", logits}, {"bias", route_options.bias}, {"padding", route_options.padding}}, shared);
}

void run_moe_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                         const TensorView& out, const WorkspaceSource& workspace,
                         const RouteOptions& route_options, const MoeOptions& options, Stream stream) {
  run_from_logits(x, experts, logits, top_k, out, workspace, route_options, options, stream);
}

bool try_router_and_moe(const RouterInputs& inputs, const TensorView& normed, const Experts& experts,
                        const TensorView& logits, int top_k, const TensorView& out,
                        const WorkspaceSource& workspace, const RouteOptions& route_options,
                        const MoeOptions& options, Stream stream) {
  constexpr const char* function = "router_and_moe";
  // A part of the card may have too few neighbouring SMs for a cluster.
  constexpr int min_multiprocessors = 64;
  const Anchor x{function, "x", inputs.x};
  input_rows(function, x.view, experts);
  const Experts* shared = inputs.shared ? &*inputs.shared : nullptr;
  if (shared != nullptr) input_rows(function, x.view, *shared);
  const MoeProblem problem =
      make_problem(function, experts, x.view.shape[0], top_k, x.view.dtype, options, shared);
  const DeviceFacts device = facts_of(x.view.device);
  if (!plan_for(function, problem, device, options.kernel).kernel->fuses(problem)) return false;
  if (const gpu::DeviceScope scope(x.view.device);
      gpu::DeviceScope::multiprocessors(stream, device.multiprocessors) < min_multiprocessors)
    return false;
  RouterProduct product{norm_call(x, inputs.norm, "norm", {"normed", normed}),
                        token_rows(x.argument("weight", inputs.weight)
                                       .dtype({x.view.dtype})
                                       .shape({experts.global_experts(), experts.hidden()})),
                        {}};
  if (const std::optional<TensorView>& bias = inputs.bias) {
    x.argument("bias", *bias).floating().shape({experts.global_experts()});
    product.bias = {bias->data, bias->dtype, 0, bias->strides[0]};
  }
  x.argument("logits", logits).writable();
  check_apart(function, {{"out", out}}, {{"normed", normed}});
  // Every block reads the inputs, whichever has written already.
  check_apart(function, {{"normed", normed}, {"summed", inputs.norm.summed}, {"logits", logits}},
              {{"x", x.view}, {"residual", inputs.norm.residual}});
  run_from_logits(normed, experts, logits, top_k, out, workspace, route_options, options, stream, &product,
                  inputs.after_router ? &inputs.after_router : nullptr, shared);
  return true;
}

void moe(const TensorView& x, const Experts& experts, const TensorView& ids, const TensorView& gates,
         const TensorView& out, const TensorView& workspace, const MoeOptions& options, Stream stream) {
  run_moe(x, experts, ids, gates, out, always(workspace), options, stream);
}

void moe_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                     const TensorView& out, const TensorView& workspace, const RouteOptions& route_options,
                     const MoeOptions& options, Stream stream) {
  run_moe_from_logits(x, experts, logits, top_k, out, always(workspace), route_options, options, stream);
}

Plan explain_on(const DeviceFacts& device, const Experts& experts, int64_t tokens, int top_k, DType dtype,
                const MoeOptions& options) {
  check_input_precision("explain", Access::data(experts).input_precision, device.is_gpu);
  return explain_problem("explain", make_problem("explain", experts, tokens, top_k, dtype, options), device,
                         options.kernel);
}

Plan explain(const Experts& experts, int64_t tokens, int top_k, DType dtype, const MoeOptions& options) {
  return explain_on(facts_of(experts.device()), experts, tokens, top_k, dtype, options);
}

void reference_moe(const TensorView& x, const Experts& experts, const TensorView& ids,
                   const TensorView& gates, const TensorView& out, const MoeOptions& options) {
  constexpr const char* function = "reference_moe";
  const TokenRows rows = input_rows(function, x, experts);
  const Choices choices = choices_of(function, ids, gates, x);
  double* result = reference_output({function, "x", x}, "out", out, {x.shape[0], x.shape[1]});
  reference::moe(make_problem(function, experts, x.shape[0], ids.shape[1], x.dtype, options), rows, choices,
                 result);
}

}  // namespace turnout
