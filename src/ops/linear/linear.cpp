#include "turnout/linear.h"

#include "ops/cache/checks.h"
#include "ops/explain.h"
#include "ops/linear/internal.h"
#include "ops/norm/internal.h"

namespace turnout {

static std::string problem_text(const LinearProblem& problem) {
  const WeightData& weight = *problem.weight;
  return join("problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.dtype),
              "\nweights:   ", weight.experts == 1 ? "" : join(weight.experts, " of "), weight.rows, " x ",
              weight.columns, " in ", name_of(weight), '\n');
}

LinearInputs::LinearInputs(const char* function, const TensorView& x, const Weight& weight,
                           const LinearOptions& options)
    : x_{function, "x", x}, weight_(weight), options_(options) {
  check_x();
  call_.problem = {&Access::data(weight), static_cast<int>(x.shape[0]), x.dtype, InputStep::none,
                   options.batch_invariant};
  call_.x = head_rows(x_.argument("x", x));
  call_.weight_ready = options.weight_ready;
  set_step();
  set_bias();
}

void LinearInputs::check_x() const {
  const char* function = x_.function;
  const TensorView& x = x_.view;
  const Argument argument(function, "x", x);
  argument.dtype({DType::bf16, DType::fp16});
  if (weight_.experts() == 1 && (x.rank != 3 || x.shape[1] != 1)) {
    argument.shape({"tokens", weight_.columns() * (options_.activation ? 2 : 1)},
                   x.rank > 2 ? "Flatten the batch into tokens." : "");
  } else {
    argument.shape({"tokens", weight_.experts(), weight_.columns()},
                   "Each of the weight's matrices has its own input.");
    if (const char* name = options_.bias         ? "bias"
                           : options_.norm       ? "norm"
                           : options_.activation ? "activation"
                                                 : nullptr)
      fail(function, name, " was given with an x of 3 dimensions; expected none, or an x of [tokens, K].");
  }
  argument.on(weight_.device(), "weight");
  check_range(function, "tokens", x.shape[0], 0, max_slots / std::max<int64_t>(weight_.experts(), 1));
  if (x.shape[0] > 1)
    check_range(function, "the row stride of x", x.strides[0], 0, max_x_bytes / 2 / (x.shape[0] - 1));
}

void LinearInputs::set_step() {
  const char* function = x_.function;
  LinearProblem& problem = call_.problem;
  if (options_.normed && !options_.norm)
    fail(function, "normed was given without norm; expected the norm's weights too.");
  if (options_.norm) {
    if (options_.activation) fail(function, "norm and activation were both given; expected at most one.");
    problem.step = InputStep::norm;
    call_.norm = norm_call(x_, *options_.norm, "norm", {"normed", options_.normed});
  } else if (options_.activation) {
    if (*options_.activation != Activation::silu)
      fail(function, "activation is another than silu; expected silu, or none.");
    problem.step = InputStep::silu_mul;
    call_.silu_mul = {
        problem.dtype, problem.tokens, problem.weight->columns, token_rows(x_.argument("x", x_.view)), {}};
  }
  if (problem.weight->columns == 0) problem.step = InputStep::none;
}

void LinearInputs::set_bias() {
  if (!options_.bias) return;
  const TensorView& bias = *options_.bias;
  const Argument argument = x_.argument("bias", bias).floating();
  if (bias.rank == 2) {
    call_.out.bias = argument.shape({call_.problem.tokens, weight_.rows()}).array();
  } else {
    argument.shape({weight_.rows()}, "One row for each token will do too.");
    call_.out.bias = {bias.data, bias.dtype, 0, bias.strides[0]};
  }
}

void LinearInputs::check_overlaps(const TensorView& out, const TensorView& workspace) const {
  const char* function = x_.function;
  const std::optional<Norm>& norm = options_.norm;
  const NamedView summed = norm ? NamedView("summed", norm->summed) : NamedView();
  const NamedView bias("bias", options_.bias);
  const std::initializer_list<NamedView> written{
      {"out", out}, {"workspace", workspace}, {"normed", options_.normed}, summed};
  for (const TensorView& tensor : Access::tensors(weight_))
    check_apart(function, written, {{"weight", tensor}});
  check_apart(function, {{"out", out}, {"workspace", workspace}},
              {{"x", x_.view},
               norm ? NamedView("norm", norm->weight) : NamedView(),
               norm ? NamedView("residual", norm->residual) : NamedView(),
               norm ? NamedView("pending", norm->pending) : NamedView()});
  check_apart(function, {{"workspace", workspace}, {"normed", options_.normed}, summed}, {bias});
  check_same_or_apart(function, {"out", out}, bias);
}

bool LinearInputs::norm_is_in_place() const {
  const NormCall& norm = call_.norm;
  const auto is_input = [&](const TokenRows& rows) {
    return rows.data != nullptr &&
           (rows.data == norm.x.data || rows.data == norm.residual.data || rows.data == norm.pending.data);
  };
  return is_input(norm.out) || is_input(norm.summed);
}

void LinearInputs::run_step() {
  const Device device = x_.view.device;
  TokenRows inputs{call_.region<uint16_t>(Region::inputs), weight_.columns()};
  if (call_.problem.step == InputStep::norm) {
    if (options_.normed) inputs = call_.norm.out;
    call_.norm.out = inputs;
    run_on(device, cpu::rms_norm, TURNOUT_RUN(gpu::rms_norm), call_.norm);
  } else {
    call_.silu_mul.out = inputs;
    run_on(device, cpu::silu_mul, TURNOUT_RUN(gpu::silu_mul), call_.silu_mul);
  }
  call_.x = {reinterpret_cast<uint8_t*>(inputs.data), 2 * inputs.stride, 2 * inputs.stride};
  call_.problem.step = InputStep::none;
}

void LinearInputs::run(const TensorView& out, const WorkspaceSource& workspace, Stream stream) {
  const TensorView& x = x_.view;
  const Argument result = x_.argument("out", out).dtype({x.dtype, DType::fp32});
  if (x.rank == 2) {
    result.shape({x.shape[0], weight_.rows()});
  } else {
    result.shape({x.shape[0], weight_.experts(), weight_.rows()});
  }
  result.contiguous_rows().writable();
  call_.out = {out.data, out.dtype, out.strides[0], x.rank == 3 ? out.strides[1] : 0, call_.out.bias};
  const auto [kernel, scratch] = plan_call(call_, x_, options_.kernel, workspace, "explain_linear");
  if (call_.problem.tokens == 0) return;
  check_overlaps(out, scratch);
  call_.stream = call_.norm.stream = call_.silu_mul.stream = stream;
  // In place, one block's writes would reach the others' reads.
  if (call_.problem.step != InputStep::none &&
      (!kernel->fuses(call_.problem) || norm_is_in_place() || is_empty(out))) {
    run_step();
  }
  if (!is_empty(out)) run_on(x.device, kernel->run, call_);
}

Plan LinearInputs::explain(const DeviceFacts& device) const {
  return explain_problem(x_.function, call_.problem, device, options_.kernel);
}

void LinearInputs::run_reference(const TensorView& out) const {
  const int64_t tokens = call_.problem.tokens;
  reference::linear(call_, x_.view.rank == 2 ? reference_output(x_, "out", out, {tokens, weight_.rows()})
                                             : reference_output(x_, "out", out,
                                                                {tokens, weight_.experts(), weight_.rows()}));
}

void linear(const TensorView& x, const Weight& weight, const TensorView& out, const TensorView& workspace,
            const LinearOptions& options, Stream stream) {
  LinearInputs("linear", x, weight, options).run(out, always(workspace), stream);
}

Plan explain_linear(const TensorView& x, const Weight& weight, const LinearOptions& options) {
  return LinearInputs("explain_linear", x, weight, options).explain(facts_of(x.device));
}

}  // namespace turnout
