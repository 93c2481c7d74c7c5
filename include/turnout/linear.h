#pragma once

#include <optional>
#include <string>

#include "turnout/experts.h"
#include "turnout/norm.h"
#include "turnout/plan.h"
#include "turnout/weight.h"

namespace turnout {

struct LinearOptions {
  /// Floating [N], or [tokens, N], which may be `out`.
  std::optional<TensorView> bias = std::nullopt;
  /// x goes through `rms_norm` first.
  std::optional<Norm> norm = std::nullopt;
  /// Where to write that norm's result, if the caller needs it too. It may be `x`.
  std::optional<TensorView> normed = std::nullopt;
  /// Only silu. x is then [tokens, 2K], gate and up, and the product's input is silu(gate) * up.
  std::optional<Activation> activation = std::nullopt;
  /// A token's bits do not depend on the rest of its batch.
  bool batch_invariant = false;
  /// Promises that the weight was last written before the latest launch on the stream that is not Turnout's.
  /// A GPU can then load it while the calls before this one still run.
  bool weight_ready = false;
  /// Forces the kernel of this name; one that does not apply is refused. Empty: the plan chooses.
  std::string kernel = "";  // NOLINT(readability-redundant-string-init): initialisers may then omit it
};

/// out[t] = weight @ x[t] + bias, for few tokens at the speed of reading the weight.
///
/// `x`: bf16 or fp16 [tokens, K], rows contiguous and 16-byte aligned. `weight`: one matrix [N, K].
/// `out`: x's dtype or fp32 [tokens, N], rows contiguous.
/// With a weight of E matrices, `x` is [tokens, E, K] and `out` [tokens, E, N]. That takes no bias, norm or
/// activation.
/// `workspace`: uint8 [at least `Plan::workspace_bytes`], 16-byte aligned, holding anything.
/// On a GPU this only launches work on `stream`, so it can be captured in a graph.
void linear(const TensorView& x, const Weight& weight, const TensorView& out, const TensorView& workspace,
            const LinearOptions& options = {}, Stream stream = nullptr);

/// It reads shapes, dtypes and devices, never data.
Plan explain_linear(const TensorView& x, const Weight& weight, const LinearOptions& options = {});

}  // namespace turnout
