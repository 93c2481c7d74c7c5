#include "turnout/norm.h"

#include <cmath>

#include "ops/norm/internal.h"
#include "ops/plan.h"

namespace turnout {

TokenRows token_rows(const Argument& argument) {
  argument.vector_rows();
  return {static_cast<uint16_t*>(argument.view().data), argument.byte_stride(0) / 2};
}

const uint16_t* norm_weights(const Anchor& x, const char* name, const TensorView& weights, int64_t columns,
                             float epsilon) {
  if (!(epsilon >= 0 && std::isfinite(epsilon)))
    fail(x.function, "epsilon is ", epsilon, "; expected a finite number that is not negative.");
  x.argument(name, weights).dtype({x.view.dtype}).shape({columns}).vector_rows();
  return static_cast<const uint16_t*>(weights.data);
}

NormCall norm_call(const Anchor& x, const Norm& norm, const char* weight_name, const NamedView& out) {
  const char* function = x.function;
  const int64_t tokens = x.view.shape[0];
  const int64_t columns = x.view.shape[1];
  const auto like_x = [&](const char* name, const TensorView& view) {
    return x.argument(name, view).dtype({x.view.dtype}).shape({tokens, columns});
  };
  NormCall call;
  call.dtype = x.view.dtype;
  call.tokens = static_cast<int>(tokens);
  call.columns = static_cast<int>(columns);
  call.epsilon = norm.epsilon;
  call.weight = norm_weights(x, weight_name, norm.weight, columns, norm.epsilon);
  call.x = token_rows(x.argument(x.name, x.view));
  if (norm.residual) call.residual = token_rows(like_x("residual", *norm.residual));
  if (!norm.residual && (norm.summed || norm.pending))
    fail(function, norm.summed ? "summed" : "pending", " was given without residual; expected that too.");
  if (norm.pending) call.pending = token_rows(like_x("pending", *norm.pending));
  if (norm.summed) call.summed = token_rows(like_x("summed", *norm.summed).writable());
  if (out.view != nullptr) call.out = token_rows(like_x(out.name, *out.view).writable());
  const NamedView summed("summed", norm.summed);
  // Each element is read before it is written.
  for (const NamedView& written : {out, summed}) {
    check_same_or_apart(function, written, {x.name, x.view});
    check_same_or_apart(function, written, {"residual", norm.residual});
    check_same_or_apart(function, written, {"pending", norm.pending});
  }
  check_apart(function, {out, summed}, {{weight_name, norm.weight}});
  return call;
}

void rms_norm(const TensorView& x, const Norm& norm, const TensorView& out, Stream stream) {
  constexpr const char* function = "rms_norm";
  Argument(function, "x", x)
      .dtype({DType::bf16, DType::fp16})
      .shape({"tokens", "columns"}, x.rank > 2 ? "Flatten the batch into tokens." : "");
  check_range(function, "tokens", x.shape[0], 0, max_slots);
  if (x.shape[1] % 8 != 0 || x.shape[1] > max_channels)
    fail(function, "x has ", x.shape[1], " columns; expected a multiple of 8, up to ", max_channels, '.');
  NormCall call = norm_call({function, "x", x}, norm, "weight", {"out", out});
  call.stream = stream;
  if (!is_empty(x)) run_on(x.device, cpu::rms_norm, TURNOUT_RUN(gpu::rms_norm), call);
}

}  // namespace turnout
